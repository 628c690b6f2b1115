"""The engine's process, and the channel between it and the frontend."""
