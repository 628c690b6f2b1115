"""Reads the tensors of a GGUF that `gguf` has described."""
