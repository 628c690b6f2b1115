"""Adapters, by vLLM's module names."""
