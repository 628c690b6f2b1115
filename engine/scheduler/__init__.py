"""What each step computes, in plain integers."""
