"""Synthetic series, and a real Prometheus that holds them."""

import json
import subprocess
import time as clock
from contextlib import contextmanager
from datetime import UTC, datetime

import httpx

from gpu_attribution.blueprint.collectors.prometheus.collector import PrometheusCollector
from gpu_attribution.blueprint.core.connectors import Attempt, Request
from gpu_attribution.blueprint.core.settings.backends import PrometheusSettings
from gpu_attribution.engine import Coverage, Workload
from helpers.servers.processes import free_port, program, running, wait_for
from helpers.support import DAY


def seconds(time, day=DAY):
    """Since the epoch, from "12:00:00" (in UTC), a datetime or a number."""
    if isinstance(time, str):
        time = datetime.fromisoformat(f"{day}T{time}+00:00")
    return time.timestamp() if isinstance(time, datetime) else time


def series(name, labels, steps, until="12:15:00", every=30, day=DAY):
    """Scraped from the first of `steps` on. Each step is a time and the value from then on; None is a gap."""
    steps = sorted((seconds(time, day), value) for time, value in steps.items())
    values = []
    for time in range(int(steps[0][0]), int(seconds(until, day)) + 1, every):
        if (value := next(value for since, value in reversed(steps) if since <= time)) is not None:
            values.append([time, str(value)])
    return {"metric": {"__name__": name, **labels}, "values": values}


def climbing(name, node, rate, since="09:45:00", until="12:15:00"):
    """A port's counter that is high already, and rises by so much a second for a while."""
    first, last = seconds(since), seconds(until)
    times = range(int(seconds("09:45:00")), int(seconds("12:15:00")), 30)
    values = [[time, str(10**9 + int(rate * max(0, min(time, last) - first)))] for time in times]
    return {"metric": {"__name__": name, "instance": f"{node}:9100", "device": "mlx5_3", "port": "1"}, "values": values}


def gpu(node, index=0, **more):
    """The labels that dcgm-exporter gives a GPU."""
    address = f"00000000:{0x3B + index:02X}:00.0"
    return {"Hostname": node, "gpu": str(index), "UUID": f"GPU-{node}-{index}", "pci_bus_id": address, **more}


def xid_gauge(labels, steps, name="DCGM_FI_DEV_XID_ERRORS", **options):
    """One series for each code, as the `err_code` label makes them."""
    return [
        series(
            name,
            {**labels, "err_code": str(code)},
            {at: code if now == code else None for at, now in steps.items()},
            **options,
        )
        for code in dict.fromkeys(steps.values())
        if code is not None
    ]


def response(all_series):
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": list(all_series)}})


def collect(url, nodes, start="10:00:00", end="12:12:00", cluster=None, retries=0, seconds_allowed=60, **settings):
    """The content of each source that the collector gives, and its notes."""
    start, end = (datetime.fromtimestamp(seconds(time), UTC) for time in (start, end))
    attempt = Attempt(workload=Workload(id="77", cluster=cluster, nodes=tuple(nodes), start=start, end=end))
    deadline = clock.monotonic() + seconds_allowed
    request = Request(attempt=attempt, start=start, end=end, timezone="UTC", deadline=deadline, retries=retries)
    items = list(PrometheusCollector(PrometheusSettings(url=url, **settings)).collect(request))
    files = {item.source: item.stream.read(-1) for item in items if not isinstance(item, Coverage)}
    return files, [item for item in items if isinstance(item, Coverage)]


@contextmanager
def prometheus(folder, all_series):
    """The URL of a server that was backfilled with the series. Backfilling takes longer the more hours they span."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "samples.txt").write_text("".join(_open_metrics(all_series)))
    (folder / "prometheus.yml").write_text("{}\n")
    backfill = [program("promtool"), "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=1000h"]
    subprocess.run([*backfill, folder / "samples.txt", folder / "data"], check=True, capture_output=True)
    port = free_port()
    command = [
        program("prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        "--storage.tsdb.retention.time=100y",  # or old blocks are deleted at start-up
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with running(command, port, folder / "prometheus.log"):
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: httpx.get(f"{url}/-/ready", timeout=60).is_success, "Prometheus to be ready")
        yield url


def _open_metrics(all_series):
    for each in sorted(all_series, key=lambda each: each["metric"]["__name__"]):
        labels = dict(each["metric"])
        name = labels.pop("__name__")
        pairs = ",".join(f"{label}={json.dumps(value, ensure_ascii=False)}" for label, value in labels.items())
        yield from (f"{name}{{{pairs}}} {value} {time}\n" for time, value in each["values"])
    yield "# EOF\n"
