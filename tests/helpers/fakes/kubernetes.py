"""Fakes on loopback: a kubelet that serves logs, and as much of an API server as is read.

Tests that take the `kube` fixture run against this API server and against a real one, which keeps it honest.
"""

import copy
import itertools
import json
import re
import ssl
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from helpers.builders.kube_jobs import path_of, stamp


def serve_kubelet(logs, folder):
    def answer(path, query):
        return container_log(logs, *path.split("/")[-2:], query)

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return _serve(answer, tls)


def container_log(logs, pod, container, query):
    """`logs` maps (pod, container, previous) to a list of (time, line), or to the bytes of an answer."""
    entries = logs.get((pod, container, query.get("previous") == "true"))
    if entries is None:
        return 400, f'previous terminated container "{container}" in pod "{pod}" not found'.encode()
    if isinstance(entries, bytes):
        return 200, entries
    entries = entries[-int(query.get("tailLines", len(entries))) :]
    stamped = query.get("timestamps") == "true"
    body = "".join(f"{stamp(at)[:-1]}.123456789Z " * stamped + f"{line}\n" for at, line in entries).encode()
    return 200, body[: int(query.get("limitBytes", len(body)))]


class FakeKubernetes:
    """`refuse` maps a regex over paths to a status. `calls` lists each path with its query."""

    kubelet_port = 10250

    def __init__(self, kubeconfig):
        self.kubeconfig, self.logs, self.calls, self.refuse = kubeconfig, {}, [], {}
        self.versions = ["v1beta2", "v1beta1"]
        self._things, self._changes = {}, itertools.count(1)

    def __enter__(self):
        self._server = _serve(self._answer)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        settings = {
            "current-context": "here",
            "contexts": [{"name": "here", "context": {"cluster": "lab", "user": "me"}}],
            "clusters": [{"name": "lab", "cluster": {"server": self.url}}],
            "users": [{"name": "me", "user": {"token": "fake"}}],
        }
        self.kubeconfig.write_text(json.dumps(settings))
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def put(self, thing):
        thing["metadata"].setdefault("uid", str(uuid.uuid4()))
        stored = self._things[_unversioned(path_of(thing))] = copy.deepcopy(thing)
        stored["metadata"] |= {"resourceVersion": str(next(self._changes)), "creationTimestamp": stamp(0)}

    def delete(self, thing):
        del self._things[_unversioned(path_of(thing))]

    def _answer(self, path, query):
        self.calls.append((path, query))
        if status := next((status for pattern, status in self.refuse.items() if re.search(pattern, path)), None):
            return _failure(status, f"{path} is refused")
        if path == "/apis/kueue.x-k8s.io" and self.versions:
            return 200, {"versions": [{"version": each} for each in self.versions]}
        if path.startswith("/apis/kueue.x-k8s.io") and not any(f"/{each}/" in path for each in self.versions):
            return 404, b"404 page not found\n"
        if path.endswith("/log"):
            return self._log(path.removesuffix("/log"), query)
        if thing := self._things.get(path := _unversioned(path)):
            return 200, thing
        if not re.search(r"/(?:workloads|pods|events|nodes)$", path):
            return _failure(404, "not found")
        found = [
            {key: value for key, value in thing.items() if key != "kind"}
            for place, thing in sorted(self._things.items())
            if path in (folder := place.rpartition("/")[0], re.sub("/namespaces/[^/]+", "", folder))
            and _is_selected(thing, query)
        ]
        first = int(query.get("continue", 0))
        last = first + int(query.get("limit", len(found)))
        return 200, {"items": found[first:last], "metadata": {"continue": str(last)} if last < len(found) else {}}

    def _log(self, path, query):
        pod = self._things.get(path)
        node = pod and self._things.get(f"/api/v1/nodes/{pod['spec']['nodeName']}")
        if not node:
            return _failure(404, "not found")
        if node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"] != self.kubelet_port:
            return _failure(500, "connect: connection refused")
        if "container" not in query:
            return _failure(400, "a container name must be specified")
        return container_log(self.logs, pod["metadata"]["name"], query["container"], query)


def _unversioned(path):
    return re.sub(r"/v1beta[12]/", "/", path)


def _failure(status, message):
    return status, {"kind": "Status", "status": "Failure", "message": message, "code": status}


def _is_selected(thing, query):
    label, equals, value = query.get("labelSelector", "").partition("=")
    labels = thing["metadata"].get("labels", {})
    if label and not (labels.get(label) == value if equals else label in labels):
        return False
    terms = re.findall(r"(\w+)\.(\w+)(!?)=([^,]*)", query.get("fieldSelector", ""))
    return all((thing.get(outer, {}).get(inner) == value) != bool(negated) for outer, inner, negated, value in terms)


def _serve(answer, tls=None):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            address = urlsplit(self.path)
            status, body = answer(address.path, dict(parse_qsl(address.query)))
            if self.headers.get("Accept") == "text/plain":
                status, body = _failure(406, "only the following media types are accepted: application/json")
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    server = Server(("127.0.0.1", 0), Handler)
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    return server
