"""Keys, tenants, admin routes, and the web pages that a keyless server must not obey."""

from dataclasses import replace

import pytest

from spillgate.engine.errors import StartupError
from spillgate.server.config import ServerConfig


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def configure(engine, **settings):
    engine.config = replace(engine.config, **settings)


def test_each_of_several_keys_has_its_own_cache_on_every_route(engine):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    bodies = {"completions": {"prompt": "Hi"}, "chat/completions": chat, "messages": chat, "responses": {"input": "Hi"}}

    def salt(key, route="completions", **fields):
        assert engine.call(f"/v1/{route}", bodies[route] | fields, headers=bearer(key)).status_code == 200
        return engine.requests[-1].cache_salt

    configure(engine, api_key=("a",), admin_key="root")
    assert [salt("a"), salt("a", cache_salt="s")] == [None, "s"], "stored pages keep their names"
    configure(engine, api_key=("a", "b"))
    assert len({salt("a", route) for route in bodies}) == 1
    assert len({salt("a"), salt("b"), salt("root"), salt("a", cache_salt="s"), salt("b", cache_salt=salt("a"))}) == 5


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({}, [200, 200, 200]),
        ({"host": "::1"}, [200, 200, 200]),
        ({"host": "0.0.0.0"}, [403, 403, 403]),
        ({"admin_key": "root"}, [403, 403, 200]),
        ({"host": "0.0.0.0", "api_key": ("a",)}, [401, 200, 401]),
        ({"api_key": ("a",), "admin_key": "root"}, [401, 403, 200]),
        ({"api_key": ("a", "b")}, [401, 403, 401]),
        ({"api_key": ("a", "b"), "admin_key": "root"}, [401, 403, 200]),
    ],
)
@pytest.mark.parametrize("route", ["/reset_prefix_cache", "/flush_cache", "/sleep", "/wake_up"])
def test_who_may_use_an_admin_route(engine, route, settings, statuses):
    configure(engine, **settings)
    assert [engine.call(route, {}, headers=each).status_code for each in ({}, bearer("a"), bearer("root"))] == statuses


def test_sleep_can_be_turned_off(engine):
    configure(engine, enable_sleep_mode=False)
    assert [engine.call(route, {}).status_code for route in ("/sleep", "/wake_up", "/flush_cache")] == [403, 403, 200]


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {"Host": "127.0.0.1:8000"}, 200),
        ({}, {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, 200),
        ({}, {"Host": "rebound.example"}, 403),
        ({}, {"Host": "localhost.rebound.example"}, 403),
        ({}, {"Host": "["}, 403),
        ({}, {"Origin": "https://page.example"}, 403),
        ({}, {"Origin": "http://localhost:3000"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({"host": "0.0.0.0"}, {"Host": "spillgate.default.svc"}, 200),
        ({"host": "0.0.0.0"}, {"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"allowed_origins": ("https://ours.example",)}, {"Origin": "https://ours.example"}, 200),
        ({"allowed_origins": ("https://ours.example",)}, {"Host": "ours.example"}, 200),
        ({"api_key": ("a",)}, {"Host": "any.example", "Origin": "https://page.example", **bearer("a")}, 200),
    ],
)
def test_a_keyless_server_obeys_no_strange_page(engine, settings, headers, status):
    configure(engine, **settings)
    assert engine.post(headers=headers).status_code == status


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "SPILLGATE_ADMIN_KEY"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_in_the_environment_stops_the_start(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartupError, match=f"{variable} must not be empty"):
        ServerConfig(model="m")
