# Drafts from n-grams need no second model. They pay where replies repeat their prompts, as in editing and quoting.
model: HuggingFaceTB/SmolLM2-360M-Instruct
speculative-config:
  method: ngram
