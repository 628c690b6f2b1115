"""Models that turn a prompt into a vector or a score, and generate nothing."""
