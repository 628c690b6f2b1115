"""The paged KV cache: its bookkeeping (plain integers) and its memory."""
