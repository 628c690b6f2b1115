# Two chat models, an embedder and a reranker behind one port. They share 2 GiB by demand.
memory-budget: 2GiB
max-num-seqs: 16
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served-model-name: chat
    override-generation-config: {temperature: 0.2}
  - model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    served-model-name: large
    quantization: int4
  - sentence-transformers/all-MiniLM-L6-v2
  - cross-encoder/ms-marco-MiniLM-L6-v2
