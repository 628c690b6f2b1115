"""Structured output. The frontend writes a grammar, and the engine's process compiles it and makes its masks."""
