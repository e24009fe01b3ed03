"""The ways to one job's diagnosis: from its files, by its id, or through a service."""

import dataclasses
import gc
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from gpu_attribution.blueprint.core.config import Config
    from gpu_attribution.blueprint.diagnosis.lookup import Lookup
    from gpu_attribution.engine import Diagnosis, Timeline
    from gpu_attribution.engine.model.definitions import Cause

log = logging.getLogger(__name__)


class Result(NamedTuple):
    diagnosis: "Diagnosis"
    causes: Mapping[str, "Cause"]
    timeline: "Timeline | None"
    # The fields of a diagnosis that was looked up by its job's id.
    more: dict[str, Any]


def from_files(
    paths: list[str], rules: list[Path], job: str | None, attempt: int | None, zone: str | None, most_drains: int | None
) -> Result:
    from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
    from gpu_attribution.cli.render import terminal
    from gpu_attribution.engine.extract.fork import available_cores
    from gpu_attribution.rules.loading.catalog import load_ruleset

    gc.disable()  # millions of objects, and no cycles to speak of
    # Once glibc has freed a block this large it keeps freed memory, and no longer faults in every chunk anew.
    bytes(30 * 2**20)
    with terminal.progress_bar() as watcher:
        ruleset = load_ruleset(rules)
        analysis = analyse_files(
            paths,
            ruleset,
            job=job,
            attempt=attempt,
            timezone=zone,
            watcher=watcher,
            max_drain_nodes=most_drains,
            processes=available_cores(),
        )
    return Result(analysis.diagnosis, ruleset.causes, analysis.timeline, {})


def by_id(config: "Config", lookup: "Lookup", *, trial: bool) -> Result:
    """A trial is always computed, and leaves the store and the outputs as they are."""
    from gpu_attribution.blueprint.core.errors import StoreError
    from gpu_attribution.blueprint.core.records import status_fields
    from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
    from gpu_attribution.blueprint.features.advice.current import current_advice
    from gpu_attribution.blueprint.features.advice.node_state import COMMAND_WAIT_SECONDS
    from gpu_attribution.blueprint.runtime.service import Service, answer_in_full
    from gpu_attribution.blueprint.runtime.trials import run_trial
    from gpu_attribution.blueprint.store.database import Database
    from gpu_attribution.cli import options

    def result(
        database: Database | None, diagnosis: "Diagnosis", timeline: "Timeline | None", status: dict[str, Any]
    ) -> Result:
        advice = current_advice(database, config, diagnosis, COMMAND_WAIT_SECONDS)
        return Result(diagnosis, pipeline.ruleset.causes, timeline, status | {"current_advice": advice})

    options.start_logging()
    pipeline = Pipeline(config)
    attempt = pipeline.find(lookup)
    try:
        database = Database(config.database())
        if trial:
            outcome, status = run_trial(pipeline, database, attempt)
            return result(database, outcome.diagnosis, outcome.timeline, status)
        service = Service(pipeline, database)
        answer = answer_in_full(service, attempt, refresh=lookup.refresh)
        service.deliver()
    except StoreError as error:
        log.warning("%s: %s", "stored evidence is left out" if trial else "the diagnosis is not stored", error)
        outcome = pipeline.diagnose(attempt)
        return result(None, outcome.diagnosis, outcome.timeline, status_fields(None, outcome.provisional))
    record = answer.record
    if not answer.is_new:
        log.info("stored at %s UTC; --refresh diagnoses it again", f"{record.created_at:%Y-%m-%d %H:%M:%S}")
    timeline = answer.outcome.timeline if answer.outcome else None
    return result(database, record.diagnosis, timeline, status_fields(record, record.provisional))


def at_server(url: str, lookup: "Lookup", paths: Sequence[str] = (), replace: bool = False) -> Result:
    from gpu_attribution.cli import options
    from gpu_attribution.cli.at_server import diagnose_at
    from gpu_attribution.rules.loading.catalog import load_ruleset

    options.start_logging()
    ruleset = load_ruleset([])
    diagnosis, more = diagnose_at(url, lookup, paths, ruleset, replace=replace)
    # The service may have causes of its own, or of a later release.
    stand_in = dataclasses.replace(
        ruleset.causes["unknown"], id=diagnosis.cause, title=diagnosis.cause, sub_domain=diagnosis.sub_domain
    )
    return Result(diagnosis, {diagnosis.cause: stand_in, **ruleset.causes}, None, more)
