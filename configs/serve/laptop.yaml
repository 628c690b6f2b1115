# A small model on the CPU, leaving the machine room for other work.
model: HuggingFaceTB/SmolLM2-360M-Instruct
device: cpu
max-model-len: 8K
max-num-seqs: 8
kv-cache-memory-bytes: 1GiB
