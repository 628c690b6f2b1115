"""Runs an architecture that our decoder lacks as transformers' own modules, with our kernels plugged in."""
