"""From a checkpoint to a forward pass."""
