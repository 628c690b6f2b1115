"""`spillgate bench`: a load client for any OpenAI-compatible server."""
