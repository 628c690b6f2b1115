"""The page at `/`, in a real browser, behind a key and under a path."""

import asyncio
import socket
import threading
from dataclasses import replace

import httpx
import pytest
import uvicorn

from browser import CHROMIUM, open_page
from scripted import first, later
from serving import CHATML, wait_until
from spillgate.server.api.app import create_app
from spillgate.server.api.root_path import RootPath
from spillgate.server.serving.service import Service

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> &amp;\n```html\n  <b>é</b>\n```\n.'


@pytest.fixture
def url(engine):
    engine.use_template(CHATML + "{# <think></think> #}")
    config = replace(engine.config, api_key=("secret",), served_model_name=("<b>tiny</b>",))
    app = create_app(Service(config, engine.info, engine, engine.tokenizer, engine.template))
    server = uvicorn.Server(uvicorn.Config(RootPath(app, "/llm"), lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/llm"
        server.should_exit = server.force_exit = True
        thread.join()


def test_the_page_needs_no_key_and_may_run_only_its_own_script(url):
    reply = httpx.get(f"{url}/", trust_env=False)
    assert (reply.status_code, "tiny" in reply.text) == (200, False)
    assert reply.headers["content-security-policy"].startswith("default-src 'none'; script-src 'sha256-")


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_conversation_in_a_browser(url, engine, tmp_path):
    with open_page(tmp_path / "profile") as page:
        page.call("Page.navigate", url=url)
        page.wait_for("#notice", "needs an API key")
        page.enter("wrong")
        page.wait_for("#notice", "does not accept")
        page.evaluate("document.activeElement.select()")
        page.enter("secret")
        page.wait_for("#model", "<b>tiny</b>")

        # The reply's rest comes when its first tokens are on the screen.
        opening = first(engine.ids(f"<think>{MARKUP} hm</think>"))
        opening.prefill = replace(opening.prefill, cached_tokens=12, cached_by_tier={"disk": 8, "host": 4, "device": 0})
        add, listeners = engine.add, []
        engine.add = lambda *given: [listeners.append((asyncio.get_running_loop(), given[2])), add(*given)]
        engine._script = [opening]
        page.enter("<i>Hello</i>")
        page.wait_for(".thought", " hm")
        assert (page.texts(".answer"), page.texts("#send")) == ([""], ["Stop"])
        ((loop, listener),) = listeners
        rest = replace(later([*engine.ids(MARKUP), 2], finish_reason="stop"), request_id=engine.requests[0].id)
        loop.call_soon_threadsafe(listener.on_output, rest)
        page.wait_for("#send", "Send")
        assert (page.texts(".question"), page.texts(".answer"), page.texts(".thought")) == (
            ["<i>Hello</i>"],
            [MARKUP],
            [],
        )
        assert page.texts("code") == ["```html\n  <b>é</b>\n```"]
        page.click("summary")
        assert page.texts(".thought") == [f"{MARKUP} hm"]
        assert page.evaluate("[window.ran, document.querySelector('main img, main script, i, b')]") == [None, None]
        speed, tokens, prompt = page.texts(".figures")[0].split("  ·  ")
        assert float(speed.removesuffix(" tokens/s")) > 0
        assert tokens.startswith(f"{len(opening.token_ids + rest.token_ids)} tokens")
        assert prompt == f"prompt: 8 from disk, 4 from host memory, {len(engine.requests[0].prompt) - 12} computed"

        engine._script = [first(engine.ids("so far"))]
        page.enter("More")
        page.wait_for(".answer", "so far")
        assert f"Hello</i><|end|>\n<|start|>assistant\n{MARKUP}<|end|>\n<|start|>user\nMore" in engine.prompt
        page.click("#send")
        wait_until(lambda: engine.aborts)
        page.wait_for("#send", "Send")

        page.click("#clear")
        engine._script = [later([], finish_reason="error", error="<u>NaN</u>")]
        page.enter("Again")
        page.wait_for("#notice", "<u>NaN</u>")
        assert engine.prompt.startswith("<|start|>user\nAgain")
        assert (page.texts("main *"), page.evaluate("document.querySelector('#message').value")) == ([], "Again")
