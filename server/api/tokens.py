"""/tokenize, /detokenize and /v1/watermark/detect. Routes call these on a worker thread."""

from typing import Annotated

from pydantic import ConfigDict, Field, StrictInt

from spillgate.engine.errors import RequestError
from spillgate.engine.watermark.detection import Detection, detect
from spillgate.server.api import chat
from spillgate.server.api.bodies import ChatBody
from spillgate.server.api.errors import ApiError
from spillgate.server.api.fields import Body, List
from spillgate.server.api.replies import Json
from spillgate.server.serving.service import Service
from spillgate.server.text.tokenizer import decode_pieces

MAX_TEXT_LENGTH = 2**22  # characters. Tokenizing takes a hundred times a text's size in memory


class TokenizeBody(Body):
    """A `prompt`, or else the fields of a chat."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: List[Annotated[StrictInt, Field(ge=0)]]


def tokenize(service: Service, body: TokenizeBody) -> Json:
    if body.prompt is None:
        tokens = of_chat(service, ChatBody.model_validate(body.model_dump()))
    else:
        tokens = encode(service, "prompt", body.prompt, body.add_special_tokens is not False)
    pieces = [service.tokenizer.piece_of(token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": service.info.max_model_len, "tokens": tokens, "token_strs": pieces}


def of_chat(service: Service, body: ChatBody) -> list[int]:
    return encode(service, "messages", chat.render(service, body)[0], body.add_special_tokens)


def detokenize(service: Service, body: DetokenizeBody) -> Json:
    if max(body.tokens, default=0) >= service.info.vocab_size:
        raise RequestError("tokens", f"tokens holds an id outside 0 to {service.info.vocab_size - 1}")
    return {"prompt": "".join(decode_pieces(service.tokenizer, body.tokens, skip_special_tokens=False))}


def encode(service: Service, param: str, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) > MAX_TEXT_LENGTH:
        raise RequestError(param, f"At most {MAX_TEXT_LENGTH:,} characters can be tokenized at once.")
    return service.tokenizer.encode(text, add_special_tokens)


class DetectBody(Body):
    """Generated text without its prompt, in one of the two forms."""

    model: str | None = None
    text: str | None = None
    token_ids: List[Annotated[StrictInt, Field(ge=0, lt=2**31)]] | None = None


def detect_watermark(service: Service, body: DetectBody) -> Detection:
    if service.watermark is None:
        raise ApiError(404, "This server has no watermark. Start it with --watermark-config.")
    if body.text is not None and body.token_ids is None:
        return detect(service.watermark, encode(service, "text", body.text, add_special_tokens=False))
    if body.token_ids is not None and body.text is None:
        return detect(service.watermark, body.token_ids)
    raise RequestError("text", "Give either text or token_ids.")
