"""`diagnose --server`: sends the caller's own files to a service, which joins them with its node evidence."""

import logging
from collections.abc import Sequence
from typing import Any

from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.features.access.client import ServiceClient, read_token
from gpu_attribution.blueprint.features.access.uploads import prepare_upload
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.cli.settings import make_lookup, start_logging
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.wording import listed, plural, printable
from gpu_attribution.rules.loading.catalog import load_ruleset

log = logging.getLogger(__name__)


def diagnose_at_server(
    url: str, job: str | None, fields: dict[str, Any], paths: Sequence[str], *, replace: bool
) -> JobReport:
    lookup = make_lookup(job, **fields)
    start_logging()
    ruleset = load_ruleset([])
    diagnosis, status = _send(ServiceClient(url, read_token()), lookup, paths, ruleset, replace)
    return JobReport(diagnosis, ruleset.causes, status)


def _send(
    client: ServiceClient, lookup: Lookup, paths: Sequence[str], ruleset: Ruleset, replace: bool
) -> tuple[Diagnosis, dict[str, Any]]:
    if lookup.start and not paths:
        return client.diagnose(lookup)
    locations = client.whereabouts(lookup)
    workload = locations.attempt.workload
    named, found = prepare_upload(paths, workload.id, ruleset), locations.collect(ruleset)
    for entry in (*named.coverage, *found.coverage):
        # That no log was found is no problem if the caller named some.
        is_expected = entry.status == "empty" and entry.source is None and named.items
        if entry.error and not is_expected:
            log.warning("%s", printable(": ".join(filter(None, (entry.source, entry.error)))))
    if paths and not named.items:
        raise InputError(f"{', '.join(paths)}: there is no log, dump or capture to send")
    # A log that was found is cut to this attempt's part, so it replaces the same log named on the command line.
    items: dict[str, EvidenceItem] = {item.header.source: item for item in (*named.items, *found.items)}
    # The attempt is fixed now, in case the job is requeued in the meantime.
    pinned = lookup.model_copy(update={"attempt": lookup.attempt or workload.attempt})
    if not (items or replace):
        return client.diagnose(pinned)
    log.info("sending %s: %s", plural(len(items), "file"), printable(listed(list(items), 5)))
    return client.supply(pinned, list(items.values()), replace=replace)
