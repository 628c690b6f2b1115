"""The layers that a decoder is stacked from."""
