# A 24 GB GPU or larger. Idle conversations move to host memory, which is on by default.
model: Qwen/Qwen3-8B
device: cuda
max-model-len: auto # as much of the model's context as fits
gpu-memory-utilization: 0.92
