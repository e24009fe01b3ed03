"""Wrote the files beside it: a store on each database, and a bundle. The jobs are synthetic.

It runs in a checkout of commit 0e4fe5b, with that commit's product and test helpers:

    PYTHONPATH=tests .venv/bin/python PATH/TO/record.py
"""

# ruff: noqa: E402

import json
import re
import shutil
import sqlite3
import subprocess
import threading
import time
from pathlib import Path

# The helpers read the clock as they are imported, so it is set first: to 2026-03-04 12:00 UTC.
_real_time, _ahead = time.time, 1772625600 - time.time()
time.time = lambda: _real_time() + _ahead

from alert_jobs import BAD_MEMORY, Fleet
from corrected_jobs import NO_SEAT, current, say, take_back
from fake_slurm import FakeSlurm
from gpu_attribution.blueprint.alerts.stalls import StallWatch
from gpu_attribution.blueprint.bundle import write_bundle
from gpu_attribution.blueprint.config import load_config
from gpu_attribution.blueprint.fleet.reliability.files.reading import Stated
from gpu_attribution.blueprint.fleet.reliability.importing import import_file
from gpu_attribution.blueprint.fleet.reliability.settings import FleetSettings
from gpu_attribution.blueprint.fleet.suspects.mending import record_repair
from gpu_attribution.blueprint.lookup import Lookup
from gpu_attribution.blueprint.store.history import links, reading
from gpu_attribution.blueprint.store.personal_tokens import PersonalTokens
from gpu_attribution.blueprint.store.records import Key
from gpu_attribution.blueprint.store.requests import Requests
from gpu_attribution.blueprint.store.sweeps import Sweeps
from history_jobs import UUID, named
from kube_jobs import Cluster
from kube_stand_in import KubeStandIn
from postgres_lab import postgres
from receivers import Receiver
from sites import NO_MODULE, OUT_OF_MEMORY, Site

HERE, FOLDER = Path(__file__).parent, Path("/tmp/attribution-0e4fe5b")
CENTURY = 100 * 365 * 86400


def diagnose_jobs(fleet):
    site = fleet.site
    fleet.killed("gpu-1", 9000, job="1", log=["step 1 loss 2.0"])
    for line in named(UUID):
        fleet.fault("gpu-2", 7006, line)
    fleet.killed("gpu-2", 7000, BAD_MEMORY, job="2", log=["step 1 loss 2.0"], AllocTRES="gres/gpu:h100=8,gres/gpu=8")
    fleet.job("gpu-[3-4]", 5000, "3", log=[NO_MODULE], User="u2")
    fleet.job("gpu-[3-4]", 4000, "4", log=[NO_SEAT.format(0, 1, 3)])
    fleet.job("gpu-[3-4]", 3000, "5", state="COMPLETED")
    fleet.sweep()
    site.answer("3", refresh=True)
    say(site, current(site, "1"))
    take_back(site, say(site, current(site, "3"), cause="app.crash"))
    say(site, current(site, "4"), cause="storage.unavailable", ticket="OPS-7")

    fleet.slurm.add("6", "RUNNING", start=fleet.now - 1000, log=["step 1 loss 2.0"], NodeList="gpu-5")
    StallWatch(site.service(), threading.Event()).look()


def record_the_fleet(fleet):
    site, now = fleet.site, fleet.now
    record_repair(site.database, load_config(site.path), "gpu-2", gpu=UUID, moment=now - 3600, note="replaced")
    outages = site.folder / "outages.csv"
    outages.write_text("node,start,end,reason\ngpu-2,2026-03-04 10:05,2026-03-04 11:00,Xid 48\n")
    import_file(outages, Stated(nodes=5, since=now - 86400, until=now), FleetSettings(), site.database, replacing=False)
    start, slot = now - 2 * links.STRETCH, ("lab", "gpu-2", "0000:3b:00", UUID)
    counts = [links.Count(start, links.Link(*slot, "3"), 12, 1)]
    links.save(site.database, start, 40, counts, [reading.Sighting(start, *slot)])


def see_a_kueue_job(url):
    with KubeStandIn(FOLDER / "kubeconfig") as server:
        cluster = Cluster(server)
        cluster.started()
        site = Site(FOLDER / "kueue", url, scheduler="kueue", kueue=cluster.settings())
        site.sweep()
        site.close()


def leave_work(fleet, workers):
    """An output that is owed a diagnosis, a request, a retry, a parked job and, with workers, a queued job."""
    site = fleet.site
    fleet.job("gpu-[3-4]", 2000, "7", log=[OUT_OF_MEMORY])
    (FOLDER / "unwritable").mkdir()
    site.configure(outputs={"jsonl": {"path": FOLDER / "unwritable"}}).sweep()
    Sweeps(site.database).park(
        Key("lab", "8", fleet.now - 1900), fleet.now - 1800, 3, "its worker died", sweepable=True
    )
    if workers:
        fleet.job("gpu-[3-4]", 100, "9", log=[OUT_OF_MEMORY])
        assert site.configure(workers={"enabled": True}).sweep().queued == 1
    Sweeps(site.database).failed(Key("lab", "10", fleet.now - 1500), fleet.now - 1200, "sacct did not answer")
    return Requests(site.database).add({"job_id": "11"}).id


def fill(url):
    """Returns what only its users know of the store."""
    slurm = FakeSlurm(FOLDER / "slurm")
    site = Site(FOLDER / "site", url, slurm={"bin_folder": slurm.bin, "retries": 0})
    with Receiver().start() as receiver:
        fleet = Fleet(site, slurm, receiver).establish(stalls={"min_gpus": 2, "interval": "0s"})
        diagnose_jobs(fleet)
        record_the_fleet(fleet)
        request = leave_work(fleet, workers=url.startswith("postgresql"))
    pipeline = site.service().pipeline
    shutil.rmtree(HERE / "bundle", ignore_errors=True)
    write_bundle(pipeline.diagnose(pipeline.find(Lookup(job_id="2"))), HERE / "bundle")
    tokens = PersonalTokens(site.database)
    (_, valid), (withdrawn, revoked) = tokens.create("u2", CENTURY, "laptop"), tokens.create("u1", CENTURY)
    tokens.revoke([withdrawn.id])
    site.close()
    see_a_kueue_job(url)
    return {"token": valid, "revoked_token": revoked, "request": request}


def main():
    FOLDER.mkdir()
    known = {"sqlite": fill(f"sqlite:///{FOLDER}/store.db")}
    (HERE / "sqlite.sql").write_text("\n".join(sqlite3.connect(FOLDER / "store.db").iterdump()) + "\n")
    shutil.rmtree(FOLDER)
    FOLDER.mkdir()
    with postgres() as server:
        known["postgresql"] = fill(url := server.new_database())
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", url], text=True)
    shutil.rmtree(FOLDER)
    # Without comments, blank lines and the commands that only psql knows.
    (HERE / "postgresql.sql").write_text(re.sub(r"(?m)^(--.*|\\.*|)\n", "", dump))
    (HERE / "known.json").write_text(json.dumps(known, indent=2) + "\n")


if __name__ == "__main__":
    main()
