"""/v1/watermark/detect. The route calls this on a worker thread."""

from typing import Annotated

from pydantic import Field, StrictInt

from spillgate.engine.errors import RequestError
from spillgate.engine.watermark.detection import Detection, detect
from spillgate.server.api import tokens
from spillgate.server.api.bodies import Body, List
from spillgate.server.api.errors import ApiError
from spillgate.server.service import Service


class DetectBody(Body):
    """Generated text without its prompt, in one of the two forms."""

    model: str | None = None
    text: str | None = None
    token_ids: List[Annotated[StrictInt, Field(ge=0, lt=2**31)]] | None = None


def respond(service: Service, body: DetectBody) -> Detection:
    if service.watermark is None:
        raise ApiError(404, "This server has no watermark. Start it with --watermark-config.")
    if body.text is not None and body.token_ids is None:
        return detect(service.watermark, tokens.encode(service, "text", body.text, add_special_tokens=False))
    if body.token_ids is not None and body.text is None:
        return detect(service.watermark, body.token_ids)
    raise RequestError("text", "Give either text or token_ids.")
