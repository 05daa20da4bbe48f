"""An OpenAI-compatible server on loopback, whose model is a few rules. A word is a token."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockServer(ThreadingHTTPServer):
    """A context manager. Subclasses misbehave by overriding `answer`, `events` or `respond`."""

    request_queue_size = 64
    models = ("/srv/weights/mock-v4",)
    context = 131072
    key = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.bodies = f"http://127.0.0.1:{self.server_port}", []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, body):
        prompt = body["messages"][-1]["content"]
        if body.get("ignore_eos"):
            return " ".join(["word"] * body["max_tokens"])
        if needle := re.search(r"safe is (\d+)", prompt):
            return f"It is {needle[1]}."
        return f"The sum.\n#### {sum(map(int, re.findall('[0-9]+', prompt[-80:])))}"

    def events(self, body, prompt_tokens):
        """A number among them is a pause, in seconds."""
        words = self.answer(body).split(" ")[: body["max_tokens"]]
        finish = "length" if len(words) == body["max_tokens"] else "stop"
        return [
            {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
            {"choices": [{"delta": {"content": words[0]}}]},
            {"choices": [{"delta": {"content": " ".join(["", *words[1:]])}, "finish_reason": finish}]},
            {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": len(words)}},
        ]

    def respond(self, handler, body):
        tokens = sum(3 + len(each["content"].split()) for each in body["messages"])
        if tokens >= self.context:
            return handler.send(400, {"message": f"{tokens} is more than the model context length"})
        handler.send(200)
        for event in self.events(body, tokens):
            if isinstance(event, float):
                time.sleep(event)
            else:
                handler.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        handler.wfile.write(b"data: [DONE]\n\n")


class _Handler(BaseHTTPRequestHandler):
    def send(self, status, content=None, **headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if content is not None:
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def is_allowed(self, path):
        given = self.headers["Authorization"]
        if self.path != path:
            return self.send(404, "no such page")
        if given != (self.server.key and f"Bearer {self.server.key}"):
            return self.send(401, {"message": f"{given} is not the key"})
        return True

    def do_GET(self):
        if self.is_allowed("/v1/models"):
            self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.is_allowed("/v1/chat/completions"):
            self.server.bodies.append(body)
            self.server.respond(self, body)

    def log_message(self, *_):
        pass
