"""OpenAI's batch files: a request on each line of one, and its result on a line of the other."""
