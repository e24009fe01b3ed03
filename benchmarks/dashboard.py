"""Times every page of the dashboard over a million stored jobs. See docs/internals/performance.md."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import big_racks
import big_reliability
import big_suspects
import httpx
from big_store import fill_with_copies

from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.demo.submissions import HEADLINE_ID
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.search import DiagnosisSearch

PROGRAM = Path(sys.executable).with_name("attribution")
MAX_MILLISECONDS, MAX_FOR_FLEET_PAGES = 300, 1000
FLEET_PAGES = [*big_reliability.PAGES, *big_suspects.PAGES, *big_racks.PAGES]
ROUNDS = 7


def pages(database: Database, jobs: int) -> list[str]:
    [large] = DiagnosisSearch(database).page(Filters(job_id=str(HEADLINE_ID)), 1).rows
    long_ago = int(time.time()) - 80 * 86400
    return [
        *(f"/?period={period}" for period in ("24h", "7d", "30d", "90d")),
        "/?period=90d&cluster=tiny",
        "/jobs",
        f"/jobs?cursor={long_ago}-0",
        f"/jobs?job={10**6 + jobs // 2}",
        "/jobs?user=user-7&cause=gpu.memory",
        "/jobs?cluster=large&owner=hardware&state=fail",
        "/jobs?node=large-0100&state=not-succeeded",
        # Nothing fits these, so the whole of an index is read.
        "/jobs?cluster=tiny&state=running",
        "/jobs?user=busiest&owner=none&state=fail",
        "/jobs?cause=none&cluster=large&state=fail",
        "/jobs?node=tiny-0008&user=nobody",
        "/jobs?node=tiny-0008&user=busiest&state=running",
        "/jobs?node=tiny-0008&state=running",
        f"/find?q={10**6 + jobs // 2}",
        f"/diagnoses/{large.diagnosis_id}",
        "/nodes/large-0100",
        "/nodes/tiny-0008",
        "/nodes/tiny-0008?responsible=true",
        "/rules",
    ]


def measure(url: str, jobs: int) -> bool:
    database = Database(url)
    if not DiagnosisSearch(database).page(Filters(), 1).rows:
        fill_with_copies(database, jobs)
    with tempfile.NamedTemporaryFile("w+") as log, tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"ATTRIBUTION_DATABASE_URL": url} | big_racks.environment(Path(folder))
        server = subprocess.Popen([PROGRAM, "serve", "--port", "0"], env=environment, stderr=log)
        try:
            while not (address := re.search(r"http://\S+", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.2)
            with httpx.Client(base_url=address[0], follow_redirects=True, timeout=120) as client:
                slowest = [max(timed(client, page) for page in each) for each in (pages(database, jobs), FLEET_PAGES)]
                return slowest[0] < MAX_MILLISECONDS and slowest[1] < MAX_FOR_FLEET_PAGES
        finally:
            server.terminate()
            server.wait()


def timed(client: httpx.Client, page: str) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        client.get(page).raise_for_status()
        times.append(1000 * (time.perf_counter() - began))
    print(f"{median(times):6.0f} ms (slowest {max(times):4.0f})  {page}", flush=True)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--database-url", help="a scratch database: filled if it is empty, and kept")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        quick = measure(arguments.database_url or f"sqlite:///{folder}/store.db", arguments.jobs)
    sys.exit(0 if quick else f"a page took {MAX_MILLISECONDS} ms or more, or a fleet page {MAX_FOR_FLEET_PAGES}")


if __name__ == "__main__":
    main()
