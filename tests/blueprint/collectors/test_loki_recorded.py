"""The fake Loki answers every recorded request as Loki 3.7.2 did."""

import json
from datetime import datetime

import httpx
import pytest

from helpers.fakes.loki import FakeLoki, nanoseconds
from helpers.support import ROOT

RECORDED = ROOT / "tests" / "recorded" / "loki"
RECORDED_AT = nanoseconds(datetime.fromisoformat("2026-12-25T11:53:17Z"))
EXCHANGES = {
    f"{path.stem}-{number}": exchange
    for path in sorted(RECORDED.glob("*.json"))
    if path.stem != "index"
    for number, exchange in enumerate(json.loads(path.read_text()), 1)
}


@pytest.fixture(scope="module")
def replay():
    def send(request):
        body = {"params": request.get("params"), "data": request.get("form"), "json": request.get("json")}
        return http.request(request["method"], request["path"], headers=request["headers"], **body)

    with FakeLoki(clock=lambda: RECORDED_AT) as loki, httpx.Client(base_url=loki.url) as http:
        send(EXCHANGES["seed-1"]["request"])
        yield send


def test_no_recording_is_missing():
    index = json.loads((RECORDED / "index.json").read_text())
    assert len(EXCHANGES) == sum(file["exchanges"] for file in index["files"])


@pytest.mark.parametrize("name", EXCHANGES)
def test_the_fake_answers_as_loki_did(replay, name):
    recorded, response = EXCHANGES[name]["response"], replay(EXCHANGES[name]["request"])
    body = {"json": response.json()} if "json" in recorded else {"text": response.text}
    assert {"status": response.status_code, "content_type": response.headers.get("Content-Type"), **body} == recorded
