"""From the URLs in a conversation to its prompt's images."""
