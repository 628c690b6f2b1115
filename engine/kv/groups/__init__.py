"""Each kind of cache group: which pages a sequence holds, and where a prefix can be resumed."""
