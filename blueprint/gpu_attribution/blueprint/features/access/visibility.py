"""A diagnosis as its job's owner sees it: their own logs, and of the rest only what bears on their job."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase

from gpu_attribution.blueprint.core.callers import Caller
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.records import Record, pack_diagnosis
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.evidence.supplies import SUPPLIED, is_supplied
from gpu_attribution.blueprint.features.access.redaction import HIDDEN, redact
from gpu_attribution.engine import Coverage, Diagnosis, Evidence
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.errors import InputError
from gpu_attribution.engine.model.diagnosis import Alternative, Finding, Symptom
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.text.wording import shorten
from gpu_attribution.rules.correlation.reports import MENTIONED
from gpu_attribution.rules.correlation.scope import OUT_OF_SCOPE

_OWN_COLLECTORS = ("job_files", "pod_logs", SUPPLIED)
_PROGRAMS_ERROR = "a program on the node logged an error"
# Enough to tell a summary, also where it was shortened.
_SUMMARY_START = 60


class UserView:
    def __init__(self, config: Config, ruleset: Ruleset) -> None:
        streams = config.loki.streams if config.loki else ()
        self._own_prefixes = ("pods/", *(f"loki/{each.name}/" for each in streams if each.kind == "job"))
        paths = (re.sub(r"\{\w+\}", "*", os.path.normpath(each)) for each in config.files.node_logs)
        self._node_logs = [f"{path.replace('[', '[[]')}*" for path in paths]
        self.log_of = {each.id: each.log for each in ruleset.signatures}
        wordings = {each.summary.partition("{process}") for each in ruleset.signatures if "{process}" in each.summary}
        self._processes = [
            re.compile(
                f"(?<={re.escape(before)}){'.{1,16}?' if before and after else '[^ (;)]+'}(?={re.escape(after)})"
            )
            for before, _, after in sorted(wordings)
        ]

    def shown(self, record: Record, caller: Caller) -> Record:
        if caller.is_operator:
            return record
        return replace(record, body=pack_diagnosis(_Cut(self, record.engine_diagnosis).result()))

    def is_own(self, source: str) -> bool:
        """What is not known to be the job's, such as a site's collector's, is taken to be shared."""
        if source.startswith("/"):
            return not any(fnmatchcase(os.path.normpath(source), pattern) for pattern in self._node_logs)
        return source == "sacct" or is_supplied(source) or source.startswith(self._own_prefixes)

    def without_processes(self, prose: str) -> str:
        for wording in self._processes:
            prose = wording.sub(HIDDEN, prose)
        return prose


class _Cut:
    def __init__(self, view: UserView, diagnosis: Diagnosis) -> None:
        self._view, self._whole = view, diagnosis
        self._nodes = {*diagnosis.workload.nodes, *diagnosis.responsible_nodes}
        self._window = Scope(workload=diagnosis.workload).window
        self._ids = [diagnosis.workload.id or ""]
        # Other sentences repeat a symptom's summary, whole or shortened.
        self._reworded = [
            (shorten(each.summary, length), shorten(self._summary(each), length))
            for each in diagnosis.symptoms
            if each.summary and each.evidence and not self._is_own(each.evidence[0], each.name)
            for length in (10**6, 200, 100)
        ]

    def result(self) -> Diagnosis:
        whole, racks = self._whole, self._whole.racks
        symptoms = tuple(self._symptoms())
        radii = tuple(replace(each, neighbours=()) for each in racks.blast_radius) if racks else ()
        return replace(
            whole,
            summary=self._prose(whole.summary),
            confidence_reasons=tuple(map(self._shared_prose, whole.confidence_reasons)),
            symptoms=symptoms,
            alternatives=tuple(
                replace(each, reason=self._shared_prose(each.reason))
                for each in whole.alternatives
                if self._is_shown(each)
            ),
            actions=tuple(
                replace(each, reason=self._prose(each.reason))
                for each in whole.actions
                if each.node is None or each.node in self._nodes
            ),
            findings=tuple(self._findings()),
            coverage=tuple(self._coverage()),
            device_events=tuple(each for each in whole.device_events if each.own),
            racks=racks and replace(racks, blast_radius=radii, replacements=()),
        )

    def _symptoms(self) -> Iterator[Symptom]:
        for symptom in filter(self._bears_on_the_job, self._whole.symptoms):
            quotes = tuple(self._quote(each, symptom.name) for each in symptom.evidence)
            reason = self._shared_prose(symptom.reason)
            yield replace(symptom, summary=self._prose(symptom.summary), reason=reason, evidence=quotes)

    def _bears_on_the_job(self, symptom: Symptom) -> bool:
        return symptom.role != "unrelated" or all(self._is_own(each, symptom.name) for each in symptom.evidence)

    def _is_shown(self, alternative: Alternative) -> bool:
        shown = list(filter(self._bears_on_the_job, self._whole.symptoms))
        node = alternative.origin.node if alternative.origin else None
        if self._whole.cause == "ambiguous" and any(node in each.nodes for each in shown if each.role == "root"):
            return True
        return any(
            alternative.reason.startswith(each.summary[:_SUMMARY_START]) and (node is None or node in each.nodes)
            for each in shown
        )

    def _findings(self) -> Iterator[Finding]:
        for finding in self._whole.findings:
            shared = [each for each in finding.evidence if not self._view.is_own(each.source)]
            if finding.id.startswith("history.") or not self._nodes.issuperset(finding.nodes):
                continue
            if not shared:
                yield replace(finding, summary=self._prose(finding.summary))
            # A mention in a shared log is anyone's own text, such as an administrator's command.
            elif finding.id not in (OUT_OF_SCOPE, MENTIONED) and all(self._in_window(each.time) for each in shared):
                quotes = tuple(map(self._quote, finding.evidence))
                yield replace(finding, summary=self._shared_prose(finding.summary), evidence=quotes)

    def _coverage(self) -> Iterator[Coverage]:
        for entry in self._whole.coverage:
            if entry.collector in _OWN_COLLECTORS or (entry.source and self._view.is_own(entry.source)):
                yield entry
            elif entry.source is None:
                failed = entry.error and entry.status in ("error", "partial")
                yield replace(entry, error="an operator can see why" if failed else None)

    def _is_own(self, quote: Evidence, signature: str | None) -> bool:
        """A node's line is shared also in a file that is no longer configured as a node's."""
        from_a_node = self._view.log_of.get(signature or "", "job") != "job"
        return is_supplied(quote.source) or (self._view.is_own(quote.source) and not from_a_node)

    def _quote(self, quote: Evidence, signature: str | None = None) -> Evidence:
        if self._is_own(quote, signature):
            return quote
        return replace(quote, text=HIDDEN if self._is_a_programs(signature) else redact(quote.text, self._ids))

    def _is_a_programs(self, signature: str | None) -> bool:
        """In a shared log, such a line may hold anything of anyone's."""
        return self._view.log_of.get(signature or "") == "job"

    def _summary(self, symptom: Symptom) -> str:
        return _PROGRAMS_ERROR if self._is_a_programs(symptom.name) else redact(symptom.summary, self._ids)

    def _prose(self, text: str) -> str:
        for before, after in self._reworded:
            text = text.replace(before, after)
        return self._view.without_processes(text)

    def _shared_prose(self, text: str) -> str:
        return redact(self._prose(text), self._ids)

    def _in_window(self, time: datetime | None) -> bool:
        return time is not None and self._window[0] <= time.timestamp() <= self._window[1]


# Any other field of a lookup makes the service read nodes or paths that the caller chose.
FIELDS_FOR_USERS = frozenset({"job_id", "cluster", "attempt", "refresh"})


def find_visible_attempt(caller: Caller, pipeline: Pipeline, lookup: Lookup) -> Attempt:
    """Another user's job is refused in the same words as one that does not exist."""
    if caller.is_operator:
        return pipeline.find(lookup)
    not_theirs = UnknownJob(
        f"{caller.name} has no job {shorten(lookup.job_id, 80)}; of an array, name one task, such as 4711_2, "
        "and name the cluster if several have the id"
    )
    if pipeline.scheduler.name_for(lookup.job_id) == KUEUE:
        if "/" not in lookup.job_id or lookup.job_id.partition("/")[0] not in caller.namespaces:
            raise not_theirs
        attempt = pipeline.find(lookup)
    else:
        try:
            attempt = pipeline.find(lookup.model_copy(update={"attempt": None}))
        except InputError:  # it may list an array's tasks, or the clusters that have such a job
            raise not_theirs from None
        if lookup.attempt and caller.may_see(attempt.workload):
            attempt = pipeline.find(lookup)
    if not caller.may_see(attempt.workload):
        raise not_theirs
    return attempt
