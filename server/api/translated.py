"""What the bodies of /v1/responses and /v1/messages share."""

from typing import Any

from pydantic import ConfigDict

from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import ChatBody
from spillgate.server.api.fields import Body


class TranslatedBody(Body):
    """Of an API that is translated onto chat. A field of chat's that it does not declare means what it does there."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None

    def as_chat(self) -> ChatBody:
        others, translated = self.model_extra or {}, self.translated()
        for name in "n", "logprobs", "prompt_logprobs", "return_token_ids", "return_sampling_mask":
            if others.get(name) and (name, others[name]) != ("n", 1):  # the reply has no place for them
                raise RequestError(name, f"{name} is not supported on this route")
        if translated.get("response_format") and "response_format" in others:
            raise RequestError("response_format", "response_format cannot be combined with this route's own format")
        stated = {key: value for key, value in translated.items() if value is not None}
        return ChatBody.model_validate(others | stated | {"model": self.model})

    def translated(self) -> dict[str, Any]:
        """Its declared fields, as chat's. None is unset."""
        raise NotImplementedError
