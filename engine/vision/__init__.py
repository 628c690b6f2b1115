"""Images, through transformers' own processors and towers."""
