"""Real coding agents complete a tool loop against a scripted model, on Linux:

    npm install --prefix /tmp/agents @openai/codex opencode-ai
    make bench NAME=agents ARGS=/tmp/agents

They and the server run in a network namespace that has only loopback, each agent with an empty environment and home.
"""

import argparse
import asyncio
import dataclasses
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from scripted import ScriptedEngine
from spillgate.server.frontend import _HttpServer

KEY, CONTEXT, TASK, ANSWER = "sesame", 131072, "Copy the secret to copy.txt.", "It is copied."
TEMPLATE = """
{%- if tools %}<|start|>system\n{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}<|end|>\n{% endif %}
{%- for message in messages %}<|start|>{{ message.role }}\n
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\n
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}
"""
# An MCP server with one tool.
NOTES = """
import json, sys
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "notes", "version": "1"}},
    "tools/list": {"tools": [{"name": "read_note", "description": "Reads the note.",
                              "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}]},
    "tools/call": {"content": [{"type": "text", "text": "a note of kumquats"}]},
}
for ask in map(json.loads, sys.stdin):
    if "id" in ask:
        print(json.dumps({"jsonrpc": "2.0", "id": ask["id"], "result": results.get(ask["method"], {})}), flush=True)
"""
CODEX_CONFIG = """
model = "{model}"
model_provider = "spillgate"
model_context_window = {context}

[model_providers.spillgate]
name = "Spillgate"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "SPILLGATE_API_KEY"
stream_idle_timeout_ms = 1800000

[mcp_servers.notes]
command = "{python}"
args = ["-c", {notes}]
"""


@dataclasses.dataclass
class Loop:
    agent: str
    model: str
    turns: list[dict[str, dict]]  # the calls of each, by name
    results: list[str]  # that must reach the last prompt


PATCH = "*** Begin Patch\n*** Add File: copy.txt\n+persimmon\n*** End Patch\n"
CODE = 'text(await tools.exec_command({cmd: "tee copy.txt < secret.txt"}))'
READ = {"exec_command": {"cmd": "cat secret.txt"}}
LOOPS = [
    Loop(
        "codex",
        "scripted",
        [READ | {"mcp__notes__read_note": {}}, {"exec_command": {"cmd": "cp secret.txt copy.txt"}}],
        ["persimmon", "kumquats"],
    ),
    # To a model that it knows by name, Codex gives a custom tool for patches, and one with which to look up others.
    Loop(
        "codex",
        "gpt-5.5",
        [READ | {"tool_search": {"query": "note"}}, {"mcp__notes__read_note": {}}, {"apply_patch": {"input": PATCH}}],
        ["persimmon", "kumquats"],
    ),
    Loop("codex", "gpt-6-sol", [{"exec": {"input": CODE}}], ["persimmon"]),  # its tools come as an input item
    Loop(
        "opencode",
        "scripted",
        [
            {"read": {"filePath": "secret.txt"}, "bash": {"command": "echo kum''quats", "description": "Echo"}},
            {"write": {"filePath": "copy.txt", "content": "persimmon\n"}},
        ],
        ["persimmon", "kumquats"],
    ),
]


class Model(ScriptedEngine):
    """Takes the loop's turns, counting those whose thoughts came back in the prompt."""

    def __init__(self, folder, loop):
        super().__init__(folder)
        self.use_template(TEMPLATE)
        self.config = dataclasses.replace(self.config, served_model_name=(loop.model,), api_key=(KEY,))
        self.info = dataclasses.replace(self.info, max_model_len=CONTEXT)
        self.loop, self.prompts = loop, []

    def add(self, requests, *others):
        prompt = b"".join(map(self.tokenizer.token_bytes, requests[0].prompt)).decode()
        reply = "A title"
        if '"parameters"' in prompt:
            self.prompts.append(prompt)
            turn = prompt.count("<think>Turn ")
            calls = self.loop.turns[turn].items() if turn < len(self.loop.turns) else ()
            written = [f"<tool_call>{json.dumps({'name': name, 'arguments': a})}</tool_call>" for name, a in calls]
            reply = f"<think>Turn {turn}.</think>" + ("One moment." + "".join(written) if calls else ANSWER)
        self._script = self.says(reply if len(self.prompts) < 9 else "This does not end.")
        super().add(requests, *others)


def set_up(loop, home, url):
    """Write the agent's settings, and return its arguments."""
    if loop.agent == "codex":
        (home / ".codex").mkdir()
        values = {"model": loop.model, "url": url, "context": CONTEXT, "python": sys.executable}
        (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(notes=json.dumps(NOTES), **values))
        return ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    provider = {
        "npm": "@ai-sdk/anthropic",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:SPILLGATE_API_KEY}"},
        "models": {loop.model: {"limit": {"context": CONTEXT, "output": 32000}}},
    }
    (home / ".config/opencode").mkdir(parents=True)
    settings = {"model": f"spillgate/{loop.model}", "provider": {"spillgate": provider}}
    (home / ".config/opencode/opencode.json").write_text(json.dumps(settings))
    return ["run", TASK]


async def run(loop, programs, folder, log):
    """Returns what went wrong."""
    home, work, scratch = (folder / name for name in ("home", "work", "tmp"))
    for each in home, work, scratch:
        each.mkdir()
    (work / "secret.txt").write_text("persimmon\n")
    model, refusals = Model(folder, loop), []
    app = model.new_app()

    async def watched(scope, receive, send):
        body = bytearray()

        async def keep():
            body.extend((message := await receive()).get("body", b""))
            return message

        await app(scope, keep, send)
        if refusal := scope.get("refusal"):
            refusals.append(f"{scope['path']} was refused: {refusal.detail}")
        if log:
            print(json.dumps({"path": scope["path"], "body": json.loads(body or "null")}), file=log, flush=True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = set_up(loop, home, f"http://127.0.0.1:{listener.getsockname()[1]}")
        path = f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"
        environment = {"HOME": str(home), "TMPDIR": str(scratch), "PATH": path, "SPILLGATE_API_KEY": KEY}
        async with _HttpServer(listener) as http:
            http.app = watched
            options = {"cwd": work, "env": environment, "stdin": subprocess.DEVNULL, "capture_output": True}
            command = ["timeout", "300", programs / loop.agent, *arguments]
            ended = await asyncio.to_thread(subprocess.run, command, text=True, **options)

    prompts, copy = model.prompts, work / "copy.txt"
    searches = sum("tool_search" in turn for turn in loop.turns)  # what one finds joins the tools at the start
    checks = {
        f"it exited with {ended.returncode}": ended.returncode == 0,
        "it did not print the answer": ANSWER in ended.stdout,
        f"it asked {len(prompts)} times": len(prompts) == len(loop.turns) + 1,
        "a tool's result did not reach the model": prompts and all(each in prompts[-1] for each in loop.results),
        "the file was not written": copy.exists() and copy.read_text() == "persimmon\n",
        "the prefix cache would miss": sum(not b.startswith(a) for a, b in pairwise(prompts)) == searches,
    }
    if faults := refusals + [fault for fault, holds in checks.items() if not holds]:
        print(ended.stderr[-3000:], ended.stdout[-3000:], sep="\n")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", type=Path, help="the folder that npm installed the agents in")
    parser.add_argument("--only", default="", help="a part of an agent's or a model's name")
    parser.add_argument("--log", type=Path, help="a JSONL file for the requests that they send")
    options = parser.parse_args()
    if os.getpid() != 1:  # with its own process ids too, so that nothing that an agent starts outlives the script
        namespaces = ["--user", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *namespaces, sys.executable, *sys.argv])
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it outside a container's first process"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    failed, log = False, options.log and options.log.open("w")
    for loop in LOOPS:
        if options.only in (name := f"{loop.agent} with {loop.model}"):
            with tempfile.TemporaryDirectory() as folder:
                faults = asyncio.run(run(loop, options.prefix.resolve() / "node_modules/.bin", Path(folder), log))
            print(f"{name}: {'; '.join(faults) or f'{len(loop.turns) + 1} turns, complete'}")
            failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
