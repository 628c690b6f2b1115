# Drafts from n-grams need no second model. They pay where replies repeat their prompts, as in editing and quoting.
# They are the default on a CPU, and this turns them on for a GPU.
model: HuggingFaceTB/SmolLM2-360M-Instruct
speculative-config:
  method: ngram
