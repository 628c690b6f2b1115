"""The text watermark's settings and its detector. The sampler's kernels apply it."""
