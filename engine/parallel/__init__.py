"""Tensor parallelism. Rank 0 is a whole engine; every other rank is a runner that does as it is told."""
