"""A request's life, apart from any wire format."""
