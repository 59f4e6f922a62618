"""Another maker's server of OpenAI's API, on loopback, and commands run in this process."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from typer.testing import CliRunner

from exserve.cli.main import app

HANG = object()
"""In a reply: wait there until the client hangs up."""
HOSTILE = "[red]a\x1b]0;title\x07\x9b2J\u202e:smile:[/]"
HOSTILE_SPELT = r"[red]a\x1b]0;title\x07\x9b2J\u202e:smile:[/]"


def exserve(*arguments, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    print(result.stdout, result.stderr)
    return result


def failure(*arguments, **options):
    """The single line with which the command must end."""
    result = exserve(*arguments, **options)
    assert result.exit_code == 1
    return result.stderr.splitlines()[-1]


def delta(content=None, finish_reason=None, **fields):
    return {"choices": [{"delta": {"content": content, **fields}, "finish_reason": finish_reason}]}


def seven_tokens(body):
    usage = {"prompt_tokens": 20, "completion_tokens": 7}
    pieces = [delta(role="assistant"), delta("One two"), delta(" three.", "stop")]
    return [*pieces, {"choices": [], "usage": usage}, "[DONE]"]


class ForeignServer(ThreadingHTTPServer):
    """`reply(body)` gives a stream's events, or a status and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages = {"/v1/models": {"data": [{"id": "m"}]}}
        self.key = None
        self.reply = seven_tokens
        self.bodies = []
        self.has_hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            self._send(401, {"error": "who?"})
        elif self.path in self.server.pages:
            self._send(200, self.server.pages[self.path])
        else:
            self._send(404, {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        reply = self.server.reply(body)
        if isinstance(reply, tuple):
            return self._send(*reply)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b": a comment\r\n\r\n")
        for event in reply:
            if event is HANG:
                self.rfile.read()
                return self.server.has_hung_up.set()
            data = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"data:{data}\r\n\r\n".encode())
        return None

    def _send(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass
