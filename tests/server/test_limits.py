"""What one client may hold: places in the queue, headers, uploads and connections. And what the operator sees of it."""

import asyncio
import logging
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from scripted import first
from serving import wait_until
from spillgate.server import connections, logs
from spillgate.server.api import uploads
from spillgate.server.api.errors import ApiError
from spillgate.server.frontend import _HttpServer
from spillgate.server.serving.admission import MAX_CHOICES, Admission, NotAdmitted

GET = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"


def test_less_urgent_work_fills_the_queue_only_for_its_like():
    admission = Admission(10, MagicMock())
    with admission.reserve(1500, priority=100), admission.reserve(10):
        for priority in 0, 100:
            with pytest.raises(NotAdmitted), admission.reserve(1, priority):
                pass
        with admission.reserve(MAX_CHOICES, -1), pytest.raises(NotAdmitted), admission.reserve(1, -2):
            pass
    assert admission.choices == 0


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (GET + b"Cookie: " + b"a" * 60_000 + b"\r\n\r\n", b"200"),
        (GET + b"Cookie: " + b"a" * 70_000 + b"\r\n\r\n", b"431"),
        (GET + b"A: b\r\n" * 12_000 + b"\r\n", b"431"),
        (b"GET /" + b"a" * 70_000, b"431"),
        (b"CONNECT /health HTTP/1.1\r\n\r\n", b"400"),
        (GET + b"no colon\r\n\r\n", b"400"),
    ],
    ids=["large", "too large", "too many", "a long path", "a tunnel", "invalid"],
)
def test_headers(server, request_bytes, status):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 60) as connection:
        connection.sendall(request_bytes)
        assert connection.recv(100).split()[1] == status


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
def test_an_offer_of_another_protocol_is_ignored(server, protocol):
    body = b'{"prompt": "cat"}'
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nUpgrade: %b\r\n" % protocol
    sized = head + b"Connection: Upgrade, HTTP2-Settings\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    chunked = head + b"Connection: Upgrade, close\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 60) as connection:
        connection.sendall(sized + chunked)
        replies = connection.makefile("rb")
        assert b" 200 " in replies.readline()
        connection.sendall(b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body))
        assert replies.read().count(b'"tokens":[') == 2


def test_a_newcomer_displaces_an_idle_connection_and_never_a_busy_one(monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 3)

    async def scenario(listener):
        arrived, release = asyncio.Queue(), asyncio.Event()

        async def app(scope, receive, send):
            arrived.put_nowait(None)
            await release.wait()
            await ApiError(418, "").response(scope)(scope, receive, send)

        async def connect(data):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(data)
            clients.callback(writer.close)
            return reader

        async with _HttpServer(listener) as http:
            http.app = app
            with ExitStack() as clients:
                busy = await connect(GET + b"\r\n")
                await arrived.get()
                idle = [await connect(data) for data in (b"", GET, b"", GET)]
                newcomer = await connect(GET + b"\r\n")
                await arrived.get()
                release.set()
                assert [(await each.readline()).split()[1] for each in (busy, newcomer)] == [b"418", b"418"]
                with suppress(ConnectionResetError):
                    assert await idle[0].read() == b""

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(asyncio.wait_for(scenario(listener), 60))


def test_the_upload_that_has_been_silent_longest_is_given_up(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 4 * 2**16)

    class Upload(SimpleNamespace):
        __hash__ = object.__hash__

    budget = uploads.Uploads()
    whole, active, silent, small, new = all_five = [
        Upload(received=bytearray(), counted=0, is_given_up=False, number=number) for number in range(5)
    ]
    budget.grow(whole, bytes(2**16))
    budget.finish(whole)
    budget.grow(small, b"{")
    for upload in active, silent, active, new:
        budget.grow(upload, bytes(2**16))
    assert [upload.is_given_up for upload in all_five] == [False, False, True, False, False]
    assert not silent.received


def test_a_silent_stream_gets_comments(engine, monkeypatch):
    def add_late(requests, grammar, listener, budget):
        engine.open.add(requests[0].id)
        output = replace(first([5], finish_reason="length"), request_id=requests[0].id)
        asyncio.get_running_loop().call_later(0.2, listener.on_output, output)

    monkeypatch.setattr(engine, "add", add_late)
    for seconds in 0.01, 0:
        engine.config = replace(engine.config, sse_keep_alive_interval=seconds)
        assert engine.post(stream=True).text.startswith(": keep-alive\n\n") == bool(seconds)


def test_requests_are_logged_without_their_text(engine, caplog):
    caplog.set_level(logging.INFO, "spillgate")
    engine.post(prompt="private")
    assert not caplog.records
    engine.use_template("{{ raise_exception(messages[0].content) }}")
    engine.post(messages=[{"role": "user", "content": "private"}])
    engine.post(model="private")
    engine.call("/private", {})
    engine.config = replace(engine.config, enable_log_requests=True)
    name = engine.post(prompt="private").headers["x-request-id"]
    lines = [record.message for record in caplog.records if record.name.startswith("spillgate")]
    assert [line.split()[1:3] for line in lines] == [
        ["/v1/chat/completions", "400"],
        ["/v1/chat/completions", "404"],
        ["none", "404"],
        ["/v1/completions", "200"],
    ]
    assert lines[0].endswith("bad messages") and name in lines[3] and "private" not in "".join(lines)


def test_refusals_are_counted_under_labels_that_a_client_cannot_choose(server):
    server.http.request("PURGE", "/anything")
    server.http.get("/v1/models/unknown")
    wait_until(lambda: 'handler="/v1/models/{name:path}"' in server.http.get("/metrics").text)
    assert server.metric("http_requests_total", method="other", handler="none", status="4xx") == 1


def test_a_flood_of_warnings_is_summed_up(monkeypatch, caplog):
    throttle = logs.Throttle(logging.getLogger("flood"))
    for now in [100] * 25 + [200]:
        monkeypatch.setattr(logs, "time", SimpleNamespace(monotonic=lambda now=now: now))
        throttle.warn("no")
    assert caplog.messages == ["no"] * 10 + ["no (and 15 more before it)"]
