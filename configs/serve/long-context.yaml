# Long documents that are asked about again and again: their KV waits in host memory, and then on disk.
model: Qwen/Qwen3-4B-Instruct-2507
max-model-len: 128K
max-num-seqs: 32
kv-offloading-size: 32
kv-disk-dir: ~/.cache/spillgate/kv
kv-disk-size: 200
