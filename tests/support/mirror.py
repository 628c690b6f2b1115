"""A Hugging Face mirror on loopback that serves files by name, and lists nothing unless it is told to."""

import hashlib
import http.server
import json
import threading
from contextlib import contextmanager

NAME = "example/tiny"


class Mirror(http.server.ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main = {}, None
        self.asked = []  # (revision, file)
        self.before_reply = lambda revision, name: None  # may wait, or return a status to answer with
        self.cut_short = set()
        self.lists = self.takes_ranges = False
        self.downloaded = []  # the files that were asked for as a whole
        self.token = None  # that a private model needs

    def publish(self, folder):
        self.main = f"{len(self.commits) + 1:x}" * 40
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.commits[self.main] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        return self.main


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        mirror, (_, found, rest) = self.server, self.path.partition(f"/{NAME}/resolve/")
        revision, _, name = rest.partition("/")
        commit = mirror.main if revision == "main" else revision
        mirror.asked += [(revision, name)] if found else []
        body = mirror.commits.get(commit, {}).get(name) if found else None
        if mirror.lists and self.path.startswith(f"/api/models/{NAME}"):
            commit, files = mirror.main, [{"rfilename": name} for name in mirror.commits[mirror.main]]
            body = json.dumps({"id": NAME, "siblings": files}).encode()
        status = mirror.before_reply(revision, name) or (404 if body is None else 200)
        status = 401 if mirror.token and self.headers["Authorization"] != f"Bearer {mirror.token}" else status
        body = body if status == 200 else b""
        if (wanted := self.headers["Range"]) and mirror.takes_ranges and status == 200:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            status, body = 206 if first < len(body) else 416, body[first : last + 1]
        mirror.downloaded += [name] if self.command == "GET" and found and status == 200 and not wanted else []
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if status == 200:
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET" and name not in mirror.cut_short:
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def run_mirror():
    with Mirror() as mirror:
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        yield mirror
        mirror.shutdown()
