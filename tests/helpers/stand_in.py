"""A local server that speaks OpenAI's chat completions and fails on request."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = object()


def completion(content, finish_reason="stop", **message):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, **message},
    }
    return 200, {"choices": [choice], "usage": {"completion_tokens": 7}}


def failure(status, message="failed", headers=None):
    return status, {"error": {"message": message}}, headers or {}


class StandIn:
    def __init__(self):
        self.queue = []  # answers for the next requests; after those, `answer` is asked
        self.answer = lambda body: completion("Action: [REJECT]")
        self.models = (200, {"data": [{"id": "only-model"}]})
        self.bodies, self.keys, self.headers = [], [], []
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.respond(*(stand_in.models if self.path == "/v1/models" else failure(404)))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                stand_in.bodies.append(body)
                stand_in.keys.append(self.headers["Authorization"])
                answer = stand_in.queue.pop(0) if stand_in.queue else stand_in.answer(body)
                if answer is not HANG_UP:
                    self.respond(*answer)

            def respond(self, status, body, headers=None):
                stand_in.headers.append(str(self.headers))
                content = body if isinstance(body, bytes) else json.dumps(body).encode()
                with suppress(ConnectionError):  # the client may have timed out
                    self.send_response(status)
                    for name, value in {"Content-Type": "application/json", **(headers or {})}.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
