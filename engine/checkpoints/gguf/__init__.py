"""llama.cpp's files. Their headers are turned into a usual model folder, with no need of torch."""
