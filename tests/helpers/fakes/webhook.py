"""A webhook's receiver on a loopback port, and a site that alerts it."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers.servers.processes import free_port

SECRET = "T000-s3cr3t"


class Receiver:
    """`answer` gives the status, or the status, headers and body, for what was posted."""

    def __init__(self):
        self.port, self.calls, self.taken, self._server = free_port(), [], [], None
        self.url = f"http://127.0.0.1:{self.port}/hooks/{SECRET}"
        self.answer = lambda _: 200

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                answer = receiver.answer(body)
                status, headers, text = (answer, {}, "") if isinstance(answer, int) else answer
                receiver.calls.append((dict(self.headers), body))
                receiver.taken += [body] * (status == 200)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(text)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def told(self):
        return [(each["kind"], each["nodes"], each["job_count"]) for each in self.taken]


def alerting(site, receiver, webhook=None, **alerts):
    webhooks = {"ops": {"url": receiver.url, **(webhook or {})}}
    return site.configure(alerts={"dashboard_url": "https://attribution.example", "webhooks": webhooks, **alerts})


def pass_time(monkeypatch, seconds):
    before = time.time
    monkeypatch.setattr(time, "time", lambda: before() + seconds)
