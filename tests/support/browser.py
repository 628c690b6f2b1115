"""Drive a headless Chromium, by its DevTools protocol over a pair of pipes."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess

from serving import wait_until

CHROMIUM = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"])), None)
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
--disable-component-update --no-proxy-server --remote-debugging-pipe"""


class Page:
    def __init__(self, process):
        self._process, self._ids, self._unread, self._session = process, itertools.count(), b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method, **params):
        number = next(self._ids)
        self._process.stdin.write(
            json.dumps({"id": number, "method": method, "params": params} | self._session).encode()
        )
        self._process.stdin.write(b"\0")
        while True:
            while b"\0" not in self._unread:
                more = self._process.stdout.read(2**16)
                assert more, "the browser has ended"
                self._unread += more
            message, _, self._unread = self._unread.partition(b"\0")
            if (reply := json.loads(message)).get("id") == number:
                assert "error" not in reply, reply
                return reply["result"]

    def evaluate(self, script):
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def texts(self, selector):
        """Of the elements that are shown."""
        shown = f"[...document.querySelectorAll({selector!r})].filter(each => each.checkVisibility())"
        return self.evaluate(f"{shown}.map(each => each.textContent)")

    def wait_for(self, selector, text):
        wait_until(lambda: any(text in each for each in self.texts(selector)), seconds=60)

    def click(self, selector):
        self.evaluate(f"document.querySelector({selector!r}).click()")

    def enter(self, text):
        """Type it where the focus is, and press Enter."""
        self.call("Input.insertText", text=text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)


@contextlib.contextmanager
def open_page(profile):
    """Only loopback can be reached from it."""
    flags = [*_FLAGS.split(), f"--user-data-dir={profile}", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # as root, it does not start with one
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >&2', "sh", CHROMIUM, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield Page(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
