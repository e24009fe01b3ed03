"""`diagnose --server`: the caller's own files, joined with what the service knows of the nodes."""

import logging
from collections.abc import Sequence
from typing import Any

from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem
from gpu_attribution.blueprint.features.access.client import ServiceClient, read_token
from gpu_attribution.blueprint.features.access.uploads import prepare_upload
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.wording import listed, plural, printable

log = logging.getLogger(__name__)


def diagnose_at(
    url: str, lookup: Lookup, paths: Sequence[str], ruleset: Ruleset, *, replace: bool = False
) -> tuple[Diagnosis, dict[str, Any]]:
    client = ServiceClient(url, read_token())
    if lookup.start and not paths:
        return client.diagnose(lookup)
    whereabouts = client.whereabouts(lookup)
    workload = whereabouts.attempt.workload
    by_hand, found = prepare_upload(paths, workload.id, ruleset), whereabouts.collect(ruleset)
    for entry in (*by_hand.coverage, *found.coverage):
        if entry.error and not (entry.status == "empty" and entry.source is None and by_hand.items):
            log.warning("%s", printable(": ".join(filter(None, (entry.source, entry.error)))))
    if paths and not by_hand.items:
        raise InputError(f"{', '.join(paths)}: there is no log, dump or capture to send")
    # A log that was found is cut to this attempt's part, so it outranks the same one named by hand.
    pieces: dict[str, EvidenceItem] = {piece.header.source: piece for piece in (*by_hand.items, *found.items)}
    # The job may be requeued meanwhile.
    pinned = lookup.model_copy(update={"attempt": lookup.attempt or workload.attempt})
    if not (pieces or replace):
        return client.diagnose(pinned)
    log.info("sending %s: %s", plural(len(pieces), "file"), printable(listed(list(pieces), 5)))
    return client.supply(pinned, list(pieces.values()), replace=replace)
