"""Text and HTTP. Nothing here is a public Python interface: use the command line and the routes."""
