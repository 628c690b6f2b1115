"""Where vLLM's users look for it."""

from spillgate.inputs import LoRARequest

__all__ = ["LoRARequest"]
