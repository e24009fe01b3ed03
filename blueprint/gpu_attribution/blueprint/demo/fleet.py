"""Fills a store with a month of the fictional fleet. Every verdict in it is the engine's own."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from random import Random

from pydantic import SecretStr

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.periods import DAY, HOUR
from gpu_attribution.blueprint.core.records import Record
from gpu_attribution.blueprint.demo import example, schedule
from gpu_attribution.blueprint.demo.clusters import LARGE, SMALL
from gpu_attribution.blueprint.demo.evidence import make_evidence
from gpu_attribution.blueprint.demo.jobs import DemoJob
from gpu_attribution.blueprint.demo.racks import use_demo_racks, with_racks
from gpu_attribution.blueprint.demo.random_jobs import DAYS
from gpu_attribution.blueprint.demo.suspects import add_suspects
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceSet
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.reliability.ledger import ReliabilityLedger
from gpu_attribution.blueprint.store.reliability.node_events import NodeEventStore, NodeStateEvent, WatchedPeriod
from gpu_attribution.blueprint.store.sweeps import Cursor, Sweeps
from gpu_attribution.engine.correlate.ruleset import Ruleset


def create_demo(folder: str) -> tuple[Service, Record]:
    """A service on a new store in `folder`, filled with the fictional fleet, and the record of the NVLink example."""
    # The configuration is made without the environment, which may name a real store.
    service = Service.of(Config.model_construct(database_url=SecretStr(f"sqlite:///{folder}/demo.db")))
    use_demo_racks(service.config)
    return service, fill(service.database, service.pipeline.ruleset, datetime.now(UTC))


def fill(database: Database, ruleset: Ruleset, now: datetime) -> Record:
    """Diagnose and store the 30 days before `now`, and return the NVLink example. One `now` gives one fleet."""
    now = now.astimezone(UTC).replace(microsecond=0)
    store = Diagnoses(database)

    def diagnose(dossier: EvidenceSet) -> Record:
        failed = [entry.collector for entry in dossier.coverage if entry.status == "error"]
        provisional = f"{', '.join(failed)} failed" if failed else None
        return store.save(analyse_evidence(dossier, ruleset).diagnosis, ruleset.causes, provisional=provisional)[0]

    record_gpu_models(database)
    jobs = sorted(schedule.month(now), key=lambda job: job.end)
    for job in jobs:
        diagnose(with_racks(make_evidence(job), job))
    add_suspects(database, ruleset, now, jobs)
    record_outages(database, jobs, now)
    return diagnose(example.make_evidence(now))


_IDLE_FAULTS_PER_NODE_DAY = 0.003
_REASONS = (
    "NHC: GPU count is 3, not 4",
    "NHC: IB port down",
    "Not responding",
    "dcgmi diag failed",
    "planned firmware upgrade",
)


def record_gpu_models(database: Database) -> None:
    with database.writing() as connection:
        for cluster, model in ((LARGE, "gb200"), (SMALL, "gb300")):
            nodes = [node for rack in cluster.racks for node in rack]
            ReliabilityLedger(database).record_gpu_model(connection, cluster.name, nodes, model)


def record_outages(database: Database, jobs: Sequence[DemoJob], now: datetime) -> None:
    until = int(now.timestamp())
    opens = until - 2 * DAYS * DAY
    watches = [WatchedPeriod(each.name, False, opens, until, sum(map(len, each.racks))) for each in (LARGE, SMALL)]
    events = (
        each._replace(ended=None) if each.ended and each.ended > until else each for each in _events(jobs, opens, until)
    )
    NodeEventStore(database).add(events, watches)
    Sweeps(database).save_cursor("slurm", Cursor(until - DAYS * DAY, until))


def _events(jobs: Sequence[DemoJob], opens: int, until: int) -> Iterator[NodeStateEvent]:
    random = Random(72)
    busy: dict[str, list[tuple[float, float]]] = {}
    for job in jobs:
        end = int(job.end.timestamp())
        for node in job.nodes:
            busy.setdefault(node, []).append((job.start.timestamp(), end))
        for node in job.broken:
            back = end + round(random.uniform(3, 9) * HOUR)
            yield NodeStateEvent(
                job.project.cluster.name, node, end, False, back, "DRAIN", f"job {job.id} failed on it"
            )
    # Health checks find the other faults while a node is idle.
    broken = {node for job in jobs for node in job.broken}
    nodes = [node for rack in LARGE.racks for node in rack if node not in broken]
    for node in random.choices(nodes, k=round(_IDLE_FAULTS_PER_NODE_DAY * len(nodes) * 2 * DAYS)):
        start = random.randrange(opens, until)
        end = start + round(random.lognormvariate(3.2, 1.1) * HOUR)
        following = min((began for began, ended in busy.get(node, ()) if ended > start), default=end + HOUR)
        if following > start + 2 * HOUR:
            back = min(end, int(following) - HOUR)
            yield NodeStateEvent(LARGE.name, node, start, False, back, "DRAIN", random.choice(_REASONS))
