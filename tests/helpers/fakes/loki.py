"""A Loki on loopback that reproduces tests/recorded/loki, its faults included.

    with LokiStandIn() as loki:
        push(loki.url, "lab", {"job": "syslog", "host": "gpu-1"}, [(datetime.now(UTC), "a line")])

`LokiStandIn(backfill=True)` takes entries of any age and order, and shows them at once.
"""

import json
import re
import ssl
import threading
import time
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import httpx

SECOND = 10**9
HOUR = 3600 * SECOND
_STRING = r'(?:`[^`]*`|"(?:[^"\\]|\\.)*")'
_MATCHER = rf"\s*(\w+)\s*(=~|!~|!=|=)\s*({_STRING})\s*"
_STAGE = re.compile(rf"\s*(?:(\|=|\|~|!=|!~)\s*({_STRING}(?:\s+or\s+{_STRING})*)|\|{_MATCHER})\s*")


def nanoseconds(when):
    return (
        when if isinstance(when, int) else (when - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1) * 1000
    )


def push(url, tenant, labels, entries):
    """An entry is (time, line) or (time, line, structured metadata); a time is a datetime or nanoseconds."""
    push_streams(url, tenant, [(labels, entries)])


def push_streams(url, tenant, streams):
    body = [
        {"stream": labels, "values": [[str(nanoseconds(when)), *rest] for when, *rest in entries]}
        for labels, entries in streams
    ]
    headers = {"X-Scope-OrgID": tenant} if tenant else {}
    response = _http().post(f"{url}/loki/api/v1/push", json={"streams": body}, headers=headers)
    assert response.status_code == 204, response.text


@cache
def _http():
    return httpx.Client(timeout=30, limits=httpx.Limits(max_keepalive_connections=0))


class Refusal(Exception):
    """Its arguments are a status and a text."""


class FakeLoki:
    """`intercept(call)` sees each call first, and may raise a Refusal. `calls` lists them all."""

    def __init__(self, *, backfill=False, auth=True, tls=None, clock=time.time_ns, max_entries=5000, max_hours=721):
        self.backfill, self.auth, self.clock = backfill, auth, clock
        self.max_entries, self.max_hours = max_entries, max_hours
        self.intercept = lambda call: None
        self.calls = []
        # Given with every answer to a query.
        self.warnings = []
        # By tenant and labels: {(time, line): structured metadata}.
        self._streams = defaultdict(lambda: defaultdict(dict))
        self._unflushed = set()
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.loki = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def flush(self):
        self._unflushed.clear()

    def answer(self, call):
        self.calls.append(call)
        self.intercept(call)
        if call.path not in ("/loki/api/v1/push", "/loki/api/v1/query_range"):
            raise Refusal(404, "404 page not found\n")
        if not (tenant := call.headers.get("X-Scope-OrgID") if self.auth else "fake"):
            raise Refusal(401, "no org id\n")
        with self._lock:
            if call.path.endswith("push"):
                return self._push(tenant, json.loads(call.body)["streams"])
            return self._query(tenant, call.params, call.headers.get("X-Loki-Response-Encoding-Flags"))

    def _push(self, tenant, streams):
        if not streams:
            raise Refusal(422, "error at least one valid stream is required for ingestion\n")
        now = self.clock()
        for stream in streams:
            if "values" not in stream:  # the format before version "1"
                continue
            labels = {"service_name": stream["stream"].get("job", "unknown_service"), **stream["stream"]}
            key = tuple(sorted(labels.items()))
            entries = self._streams[tenant][key]
            newest = max((stamp for stamp, _ in entries), default=0)
            for text, line, *metadata in stream["values"]:
                stamp = int(text)
                if len(line.encode()) > 256_000:
                    raise Refusal(400, "max entry size '256000' bytes exceeded")
                if not self.backfill:
                    _check_age(key, stamp, now, newest)
                    if stamp < now - 3 * HOUR:
                        self._unflushed.add((tenant, key, stamp))
                level = re.search(r"\b(ERROR|WARN|INFO)\b", line)
                detected = {"detected_level": level[1].lower() if level else "unknown"}
                entries.setdefault((stamp, line), detected | (metadata[0] if metadata else {}))
                newest = max(newest, stamp)

    def _query(self, tenant, params, flags):
        start, end, limit = int(params["start"]), int(params["end"]), int(params.get("limit", 100))
        self._check_limits(params["query"], start, end, limit)
        selector, stages = _parse(params["query"])
        found = [
            (stamp, key, line, metadata)
            for key, entries in sorted(self._streams[tenant].items())
            if all(test(dict(key), "") for test in selector)
            for (stamp, line), metadata in entries.items()
            if start <= stamp < end and (tenant, key, stamp) not in self._unflushed
            if all(test(dict(key) | metadata, line) for test in stages)
        ]
        if params.get("direction") == "forward":
            found.sort(key=lambda entry: entry[0])
        else:
            found = found[::-1]
            found.sort(key=lambda entry: (-entry[0], entry[1]))
        results = defaultdict(list)
        for stamp, key, line, metadata in found[:limit]:
            if flags:
                results[key].append([str(stamp), line, {"structuredMetadata": metadata}])
            else:
                results[tuple(sorted((dict(key) | metadata).items()))].append([str(stamp), line])
        result = [{"stream": dict(key), "values": values} for key, values in sorted(results.items())]
        data = {"resultType": "streams", "result": result} | ({"encodingFlags": [flags]} if flags else {})
        return {"status": "success", "data": data} | ({"warnings": self.warnings} if self.warnings else {})

    def _check_limits(self, query, start, end, limit):
        if limit <= 0:
            raise Refusal(400, "limit must be a positive value")
        if end < start:
            raise Refusal(400, "end timestamp must not be before or equal to start time")
        if limit > self.max_entries:
            excess = f"limit > max_entries_limit_per_query ({limit} > {self.max_entries})"
            raise Refusal(400, f"max entries limit per query exceeded, {excess}")
        if end - start > self.max_hours * HOUR:
            lengths = (
                f"query length: {(end - start) // HOUR}h0m0s, limit: {self.max_hours // 24}d{self.max_hours % 24}h"
            )
            raise Refusal(400, f"the query time range exceeds the limit ({lengths})")
        if len(query.encode()) > 128 * 1024:
            raise Refusal(400, "parse error : input size too long")


def _check_age(key, stamp, now, newest):
    def shown(when):
        return f"{datetime.fromtimestamp(when // SECOND, UTC):%Y-%m-%dT%H:%M:%SZ}"

    if stamp < (oldest := now - 168 * HOUR):
        labels = ", ".join(f'{name}="{value}"' for name, value in key)
        times = f"{shown(stamp)}, oldest acceptable timestamp is: {shown(oldest)}"
        raise Refusal(400, f"entry for stream '{{{labels}}}' has timestamp too old: {times}\n")
    if stamp < newest - HOUR:
        raise Refusal(400, f"entry too far behind, oldest acceptable timestamp is: {shown(newest - HOUR)}")


def _parse(query):
    """Tests of (labels, line): those of the selector, and those of the pipeline."""
    if not (head := re.match(rf"\{{{_MATCHER}(?:,{_MATCHER})*\}}", query)):
        raise Refusal(
            400, f"parse error at line 1, col {len(query) + 1}: syntax error: unexpected $end, expecting }} or ,"
        )
    selector = [
        _label_test(each[1], each[2], _unquote(each[3], each.start(3))) for each in re.finditer(_MATCHER, head[0])
    ]
    if all(test({}, "") for test in selector):
        raise Refusal(
            400,
            'parse error : queries require at least one regexp or equality matcher that does not have an empty-compatible value. For instance, app=~".*" does not meet this requirement, but app=~".+" will',
        )
    stages, position = [], head.end()
    while position < len(query):
        if not (stage := _STAGE.match(query, position)):
            raise Refusal(400, f"parse error at line 1, col {position + 1}: syntax error")
        if stage[1]:
            stages.append(_line_test(stage[1], [_unquote(text, position) for text in re.findall(_STRING, stage[2])]))
        else:
            stages.append(_label_test(stage[3], stage[4], _unquote(stage[5], position)))
        position = stage.end()
    return selector, stages


def _unquote(literal, position):
    try:
        return literal[1:-1] if literal[0] == "`" else json.loads(literal)
    except ValueError:
        raise Refusal(400, f"parse error at line 1, col {position + 1}: invalid char escape") from None


def _regex(pattern):
    try:
        return re.compile(pattern)
    except re.error as error:
        raise Refusal(400, f"parse error : error parsing regexp: {error}") from None


def _label_test(name, operator, value):
    fits = _regex(value).fullmatch if "~" in operator else value.__eq__
    return lambda labels, _: bool(fits(labels.get(name, ""))) != operator.startswith("!")


def _line_test(operator, texts):
    if "~" not in operator:
        return lambda _, line: any(text in line for text in texts) != (operator == "!=")
    if "(?=" in texts[0]:
        problem = "error parsing regexp: invalid or unsupported Perl syntax: `(?=`"
        raise Refusal(400, f"parse error : stage '{operator} \"{texts[0]}\"' : {problem}")
    # Loki loses the `.*` between a literal and alternatives.
    lossy = re.fullmatch(r"[\w ]+\.\*\([\w |]+\)|([\w ]+)\.\*[\w ]+(?:\|\1\.\*[\w ]+)+", texts[0])
    regex = _regex(texts[0].replace(".*", "") if lossy else texts[0])
    return lambda _, line: bool(regex.search(line)) != (operator == "!~")


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        address = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        form = body if "urlencoded" in self.headers.get("Content-Type", "") else address.query
        call = SimpleNamespace(path=address.path, headers=self.headers, params=dict(parse_qsl(form)), body=body)
        try:
            answer = self.server.loki.answer(call)
            status, text, kind = (
                (200, json.dumps(answer), "application/json; charset=UTF-8") if answer else (204, "", None)
            )
        except Refusal as refusal:
            (status, text), kind = refusal.args, "text/plain; charset=utf-8"
        self.send_response(status)
        if kind:
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def handle(self):
        try:
            super().handle()
        except (ConnectionError, ssl.SSLError):  # the client gave up
            self.close_connection = True

    def log_message(self, *_):
        pass
