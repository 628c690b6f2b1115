"""The HTTP interface: routes, request bodies and reply formats."""
