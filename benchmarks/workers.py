"""Times the sweep's queueing, and one worker, on a real Slurm and PostgreSQL. See docs/how-to/sizing.md."""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from sqlalchemy import create_engine, make_url, text
from sweep import LAB, PROGRAM, configure, run_jobs

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.queue import WorkQueue

_SIZE = text(
    "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relkind = 'r' AND relname NOT LIKE 'procrastinate%' "
    "AND relnamespace = to_regnamespace(current_schema())"
)


def one_round(config: Path, url: str, jobs: int) -> tuple[float, float, float]:
    """Jobs queued a second, jobs diagnosed a second, and bytes stored for each. It works in a schema of its own."""
    server, schema = create_engine(make_url(url).set(drivername="postgresql+psycopg")), f"benchmark_{os.getpid()}"
    with server.begin() as connection:
        connection.execute(text(f"CREATE SCHEMA {schema}"))
    try:
        own = make_url(url).update_query_dict({"options": f"-csearch_path={schema}"}).render_as_string(False)
        database = Database(own)
        queue, environment = WorkQueue(database), os.environ | {"ATTRIBUTION_DATABASE_URL": own}
        environment["ATTRIBUTION_WORKERS__ENABLED"] = "true"
        with database.reading() as connection:
            empty = connection.scalar(_SIZE)
        began = time.perf_counter()
        subprocess.run([PROGRAM, "sweep", "--quiet", "--config", config], env=environment, check=True)
        queued = time.perf_counter()
        worker = subprocess.Popen([PROGRAM, "worker", "--config", config], env=environment, stderr=subprocess.DEVNULL)
        while worker.poll() is None and any(queue.state(60)[:3]):
            time.sleep(0.2)
        done = time.perf_counter()
        worker.terminate()
        worker.wait()
        with database.reading() as connection:
            if (stored := connection.scalar(text("SELECT count(*) FROM attempts"))) != jobs:
                raise SystemExit(f"{stored} of {jobs} jobs were stored")
            size = connection.scalar(_SIZE) - empty
        database.close()
        return jobs / (queued - began), jobs / (done - queued), float(size) / jobs
    finally:
        with server.begin() as connection:
            connection.execute(text(f"DROP SCHEMA {schema} CASCADE"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database_url", help="a PostgreSQL database in which a schema may be made")
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for kind, exit_code in (("failed", 1), ("succeeded", 0)):
        with tempfile.TemporaryDirectory(prefix="workers-", dir="/tmp") as name:
            folder = Path(name)
            os.environ["SLURM_CONF"] = f"{folder}/lab/etc/slurm.conf"
            try:
                subprocess.run([LAB, "up", folder / "lab"], check=True, stdout=subprocess.DEVNULL)
                run_jobs(folder, arguments.jobs, exit_code)
                config = configure(folder)
                rounds = [one_round(config, arguments.database_url, arguments.jobs) for _ in range(arguments.rounds)]
            finally:
                subprocess.run([LAB, "down", folder / "lab"], check=True, stdout=subprocess.DEVNULL)
        queued, diagnosed, size = map(median, zip(*rounds, strict=True))
        print(
            f"{kind}: {queued:.0f} queued a second, {diagnosed:.0f} a second by one worker, {size / 1000:.1f} kB each"
        )


if __name__ == "__main__":
    main()
