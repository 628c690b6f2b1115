"""Split prefill and decode: pages held for a peer, and pulled from one."""
