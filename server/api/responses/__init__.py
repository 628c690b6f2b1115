"""OpenAI's /v1/responses: a translation onto the chat path."""
