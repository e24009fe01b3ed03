"""What only the whole month shows: a node that loses jobs without a word, a GPU, a cable, and a weakening link."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import cycle
from random import Random

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.demo import job_faults, node_faults, random_jobs
from gpu_attribution.blueprint.demo.clusters import GPU_ADDRESSES, GPUS_PER_TRAY, LARGE, Calendar
from gpu_attribution.blueprint.demo.evidence import make_evidence
from gpu_attribution.blueprint.demo.jobs import DemoJob, Scenario
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.fleet.suspects.history_lookup import HistoryLookup
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.history import links, repairs
from gpu_attribution.blueprint.store.history.links import LOOK_BACK_SECONDS, READING_SECONDS, LinkCount, NvLink
from gpu_attribution.engine.correlate.ruleset import Ruleset

# A node, what befalls the jobs on it, their size, and how many days ago they began.
_STORIES: Sequence[tuple[str, Scenario, int, tuple[float, ...]]] = (
    ("r29-t17", job_faults.NO_LOG, 1, (26, 23.5, 19, 17.6, 15.2, 11, 9.3, 6.1, 4.2, 2.5)),
    ("r64-t18", job_faults.BAD_POINTER, 1, (20.3, 14.4, 9.7, 3.3)),
    ("r58-t09", node_faults.INFINIBAND, 32, (20.4, 17.3, 6.2, 3.5)),
)
_WEAK_LINK = ("r36-t05", 2)
_WAITS = tuple(timedelta(hours=hours) for hours in range(0, 48, 2))


def add_suspects(database: Database, ruleset: Ruleset, now: datetime, month: Sequence[DemoJob]) -> None:
    """After the jobs of `month` are stored. These are held against their history, as a sweep's would be."""
    store, recall = Diagnoses(database), HistoryLookup(database, Config.model_construct(), ruleset)
    for job in sorted(_jobs(now, month), key=lambda job: job.end):
        dossier = make_evidence(job)
        diagnosis = analyse_evidence(dossier, ruleset).diagnosis
        if history := recall.evidence_for(diagnosis):
            diagnosis = analyse_evidence(replace(dossier, items=[*dossier.items, history]), ruleset).diagnosis
        store.save(diagnosis, ruleset.causes)
    _add_link_counters(database, int(now.timestamp()))
    repairs.add(database, LARGE.name, "r15-t07", "", int(now.timestamp()) - 5 * 86400, "Tray reseated")


def _jobs(now: datetime, month: Sequence[DemoJob]) -> Iterator[DemoJob]:
    others = [job for job in month if job.project.cluster is LARGE]
    calendar, chance = Calendar(now - timedelta(days=random_jobs.DAYS)), Random(31)
    for job in others:
        calendar.book(job.nodes, job.start, job.end)
    # Users whose programs keep to their memory.
    careless = {job.user for job in others if job.scenario is job_faults.BAD_POINTER}
    number = max(job.id for job in others) + 1000
    for node, scenario, size, days in _STORIES:
        owners = {job.user: job for job in others if len(job.nodes) == size}
        models = cycle(owners[user] for user in sorted(owners, key=lambda user: (user in careless, user)))
        for ago in days:
            length = timedelta(minutes=chance.randrange(40, 200), seconds=scenario.lingers)
            for start in (now - timedelta(seconds=round(ago * 86400)) + wait for wait in _WAITS):
                end = start + length
                if nodes := calendar.find(LARGE, size, start, end, near=LARGE.rack_of(node), including=node):
                    calendar.book(nodes, start, end)
                    model, number = next(models), number + 1
                    job = replace(model, id=number, attempt=1, nodes=nodes, start=start, end=end, scenario=scenario)
                    yield replace(job, node=node, gpu=3, aside=None, unheard=frozenset(), loki_down=False)
                    break


def _add_link_counters(database: Database, now: int) -> None:
    nodes, chance, end = [node for rack in LARGE.racks for node in rack], Random(36), now - now % READING_SECONDS
    for start in range(end - LOOK_BACK_SECONDS, end, READING_SECONDS):
        noisy = {(chance.choice(nodes), chance.randrange(GPUS_PER_TRAY)): chance.randint(1, 12) for _ in range(40)}
        noisy[_WEAK_LINK] = round(chance.uniform(0.7, 1.3) * 9000 * 0.78 ** ((end - start) / READING_SECONDS))
        counts = [
            LinkCount(start, NvLink(LARGE.name, node, GPU_ADDRESSES[gpu], "", ""), errors, 0)
            for (node, gpu), errors in noisy.items()
        ]
        links.save(database, start, len(nodes) * GPUS_PER_TRAY, counts, ())
