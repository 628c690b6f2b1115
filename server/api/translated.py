"""What the bodies of /v1/responses and /v1/messages share."""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

from pydantic import BeforeValidator, ConfigDict

from spillgate.engine.errors import RequestError
from spillgate.server.api.bodies import ChatBody
from spillgate.server.api.fields import Body

OR_STRING = BeforeValidator(lambda given: [{"type": "text", "text": given}] if isinstance(given, str) else given)
# In place of what a tool returned. A refusal would end the conversation, as every later request holds the same result.
UNREADABLE = "[An image or a file, which this model cannot read.]"

_HOSTED = "web_search", "web_fetch", "image_generation", "code_interpreter", "code_execution", "tool_search"
_PACKED = "spillgate:"


def is_hosted(tool_type: str) -> bool:
    """Whether the API's maker would run the tool. Agents offer some by default, and do without them."""
    return tool_type.startswith(_HOSTED)


def pack_thought(text: str) -> str:
    """For the opaque field in which clients carry reasoning. It keeps nothing secret from them, as they may ask for
    the text, so it needs no key that replicas and restarts would have to share.
    """
    return _PACKED + b64encode(text.encode()).decode()


def unpack_thought(packed: str) -> str:
    """Nothing, if another server wrote it."""
    with suppress(ValueError):
        return b64decode(packed.removeprefix(_PACKED)).decode() if packed.startswith(_PACKED) else ""
    return ""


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


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}
