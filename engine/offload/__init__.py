"""The bytes of pages off the device: in host memory, on disk, in a shared store, or at a peer."""
