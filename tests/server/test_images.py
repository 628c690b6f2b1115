"""Images in each API: where they may come from, what is refused, and the prompt that the engine gets."""

import base64
import dataclasses
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import quote

import numpy as np
import PIL.Image
import pytest
from PIL import ImageOps

from pictures import Seeing, data_url, file_of, parts_of, picture
from spillgate.engine.vision.decoding import decode, size_of
from spillgate.engine.vision.processor import Processor
from spillgate.server.config import ServerConfig
from spillgate.server.images.prompts import ImagePrompts
from spillgate.server.serving.service import Service
from spillgate.server.text.loading import load_text_tools

CAT, WIDE = picture(0), picture(1, 72, 24)
FILE = file_of(CAT)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Seeing(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture
def configure(engine, model, monkeypatch):
    def configure(**settings):
        engine.config = ServerConfig(model=str(model.folder), **settings)
        engine.tokenizer, engine.template = load_text_tools(engine.config)
        engine.info = dataclasses.replace(engine.info, no_images=None, vocab_size=416, max_model_len=500)
        monkeypatch.setattr(Service, "images", ImagePrompts(engine.config, 500))  # each call has a new service

    configure()
    return configure


def asking(*urls):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]


def refusal(engine, *urls, **fields):
    reply = engine.post(messages=asking(*urls), **fields)
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


def test_each_api_gives_the_processors_prompt(engine, model, configure):
    content = ["one ", CAT, " and", WIDE]
    request = engine.sent(messages=[{"role": "user", "content": parts_of(content)}])
    assert request.prompt == model.inputs(content)["input_ids"][0].tolist()
    assert [(each.data, each.stop - each.start, each.columns) for each in request.images] == [
        (FILE, 24, 6),
        (file_of(WIDE), 27, 9),
    ]

    def turn(text, image):
        return [{"role": "user", "content": [text(x) if isinstance(x, str) else image(file_of(x)) for x in content]}]

    items = turn(
        lambda x: {"type": "input_text", "text": x}, lambda x: {"type": "input_image", "image_url": data_url(x)}
    )
    blocks = turn(
        lambda x: {"type": "text", "text": x},
        lambda x: {"type": "image", "source": {"type": "base64", "data": base64.b64encode(x).decode()}},
    )
    for route, body in ("/v1/responses", {"input": items}), ("/v1/messages", {"messages": blocks, "max_tokens": 1}):
        assert engine.call(route, body).status_code == 200
        assert (engine.requests[-1].prompt, engine.requests[-1].images) == (request.prompt, request.images)
    assert engine.call("/v1/messages/count_tokens", {"messages": blocks}).json()["input_tokens"] == len(request.prompt)


def test_images_in_results_keep_their_places_when_those_are_reordered(engine, configure):
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": id, "content": parts_of([each])} for id, each in (("b", WIDE), ("a", CAT))
    ]
    messages = [{"role": "user", "content": "<|image_pad|>"}, {"role": "assistant", "tool_calls": calls}, *results]
    assert [each.data for each in engine.sent(messages=messages).images] == [FILE, file_of(WIDE)]
    engine.info = dataclasses.replace(engine.info, no_images="it is blind")
    assert not engine.sent(messages=messages).images and "cannot read" in engine.prompt
    assert "it is blind" in refusal(engine, data_url(FILE))


def test_bad_images_and_limits(engine, configure, monkeypatch):
    configure(limit_mm_per_prompt={"image": 12})
    monkeypatch.setattr("spillgate.server.images.sources.MAX_IMAGE_BYTES", 2**16)
    cases = {
        "none of the formats": [data_url(file_of(CAT, "TIFF"))],
        "damaged": [data_url(FILE[:300])],
        "at most 65,536 bytes": [data_url(FILE + bytes(2**16))],
        "at most 67,108,864 pixels": [data_url(file_of(PIL.Image.new("1", (8200, 8200))))],
        "takes no image of 900 by 1": [data_url(file_of(picture(0, 900, 1)))],
        "at most 200 times the other": [data_url(file_of(PIL.Image.new("1", (60000, 1))))],
        "at most 12 images": [data_url(FILE)] * 13,
        "maximum context length": [data_url(file_of(picture(0, 64, 64)))] * 12,
        "must be a data, http, https or file URL": ["ftp://localhost/a.png"],
    }
    for cause, urls in cases.items():
        assert cause in refusal(engine, *urls)
    assert "cannot be combined" in refusal(engine, data_url(FILE), truncate_prompt_tokens=5)


def test_images_have_their_own_threads_and_are_remembered_by_salt(engine, configure, monkeypatch):
    threads = []
    monkeypatch.setattr("spillgate.server.images.prompts.decode", lambda _: threads.append(threading.current_thread()))
    for salt in "one", "one", "another":
        engine.sent(messages=asking(data_url(FILE)), cache_salt=salt)
    assert [each.name.partition("_")[0] for each in threads] == ["spillgate-images"] * 2


def test_data_urls_as_other_encoders_write_them(engine, configure):
    text = base64.b64encode(data := FILE + bytes(1 + -len(FILE) % 3)).decode()
    bare = base64.urlsafe_b64encode(data).decode().rstrip("=")
    for url in (
        f";BASE64,{bare}",
        f";base64,{quote(text)}",
        f";base64,{base64.encodebytes(data).decode()}",
        f",{quote(data)}",
    ):
        assert engine.sent(messages=asking(f"data:image/png{url}")).images[0].data == data


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.parametrize("options", [{"max_pixels": 256}, {"size": {"shortest_edge": 64, "longest_edge": 256}}])
def test_options_reach_the_processor(model, options):
    assert (
        Processor(ServerConfig(model=str(model.folder), mm_processor_kwargs=options))(picture(0, 64, 64)).placeholders
        == 4
    )


def test_files_are_read_only_within_the_listed_folder(engine, configure, tmp_path):
    (folder := tmp_path / "my pictures").mkdir()
    for path in folder / "cat.png", tmp_path / "private.png":
        path.write_bytes(FILE)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    assert "reads no files" in refusal(engine, (folder / "cat.png").as_uri())
    configure(allowed_local_media_path=str(folder))
    assert engine.sent(messages=asking((folder / "cat.png").as_uri())).images[0].data == FILE
    outside = [folder / "link.png", folder / ".." / "private.png", tmp_path / "absent.png"]
    assert len({refusal(engine, path.as_uri()) for path in outside}) == 1


def test_only_listed_hosts_are_asked_even_after_a_redirect(engine, configure, monkeypatch):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/slow":  # a header that goes on for longer than the limit, but never pauses that long
                with suppress(OSError):
                    for byte in b"HTTP/1.1 404 " + b"x" * 200 + b"\r\n\r\n":
                        self.wfile.write(bytes([byte]))
                        time.sleep(0.02)
                return
            asked.append(self.path)
            targets = {"/moved": "/cat", "/away": f"http://localhost:{self.server.server_port}/private"}
            self.send_response(302 if self.path in targets else 200)
            self.send_header("Location", targets.get(self.path, ""))
            self.end_headers()
            self.wfile.write(FILE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            root = f"http://127.0.0.1:{host.server_port}"
            assert "--allowed-media-domains" in refusal(engine, f"{root}/cat")
            configure(allowed_media_domains=("127.0.0.1",))
            assert engine.sent(messages=asking(f"{root}/moved")).images[0].data == FILE
            assert "--allowed-media-domains" in refusal(engine, f"{root}/away")
            assert "no valid port" in refusal(engine, "http://127.0.0.1:99999/cat")
            monkeypatch.setattr("spillgate.server.images.prompts.MAX_FETCH_SECONDS", 0.2)
            assert "must arrive within" in refusal(engine, f"{root}/slow")
        finally:
            host.shutdown()
    assert asked == ["/moved", "/cat", "/away"]


def test_an_image_is_seen_as_a_person_sees_it():
    (exif := PIL.Image.Exif())[0x0112] = 6  # as a phone that was held upright saves it
    for format, options in ("PNG", {}), ("WEBP", {"lossless": True}):
        turned = file_of(CAT.transpose(PIL.Image.Transpose.ROTATE_90), format, exif=exif, **options)
        assert (size_of(turned), decode(turned).tobytes()) == (CAT.size, CAT.tobytes())
    for exif[0x0112] in range(10):
        upright = ImageOps.exif_transpose(PIL.Image.open(BytesIO(turned := file_of(CAT, "JPEG", exif=exif))))
        assert (size_of(turned), decode(turned).tobytes()) == (upright.size, upright.tobytes())
    damaged = file_of(CAT, exif=b"Exif\0\0not a TIFF")
    assert (size_of(damaged), decode(damaged).tobytes()) == (CAT.size, CAT.tobytes())
    assert decode(file_of(PIL.Image.new("RGBA", (1, 1), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(file_of(PIL.Image.fromarray(np.full((1, 1), 100 * 257, np.uint16)))).getpixel((0, 0)) == (100,) * 3
