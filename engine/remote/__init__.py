"""Pages on other machines: in a store that replicas share, or held by the peer that prefilled them."""
