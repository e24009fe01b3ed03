"""`diagnose --job`, `--server` and `--node`: the ways that ask a scheduler, a store or a service."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.features.access.client import UserClient, read_token
from gpu_attribution.blueprint.features.access.uploads import prepare_upload
from gpu_attribution.blueprint.runtime.trials import overriding_variables
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.blueprint.views.lookups import look_up_job, look_up_node
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.node import render_node
from gpu_attribution.cli.settings import config_file, duration_option, make_lookup, read_settings, start_logging
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.text.wording import listed, plural, printable
from gpu_attribution.rules.loading.catalog import load_ruleset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lookups:
    """The options that every lookup in one call shares."""

    config: Path | None
    rules: list[Path] | None
    timezone: str | None
    server: str | None

    def job(self, job: str | None, fields: dict[str, Any], *, explain: bool = False, store: bool = False) -> JobReport:
        if self.server is not None:
            return self.job_at_server(job, fields, [], replace=False)
        lookup = make_lookup(job, **fields | {"refresh": fields["refresh"] or explain or store})
        settings = read_settings(self.config, self.rules, self.timezone)
        # A flag or variable that may give another verdict than the service's makes this call a trial.
        flags = {"--rules": self.rules, "--timezone": self.timezone}
        overrides = [name for name, given in flags.items() if given]
        if explain and settings.engine:
            overrides.append("--explain in place of [engine]")
        overrides += overriding_variables(settings, config_file(self.config))
        is_trial = bool(overrides) and not store
        if explain or self.rules:  # a remote engine returns no events, and does not have these rules
            settings = settings.model_copy(update={"engine": None})
        start_logging()
        report = look_up_job(settings, lookup, trial=is_trial)
        if is_trial:
            names = ", ".join(overrides)
            log.info("job %s: a trial with %s, so nothing is stored without --store", lookup.job_id, names)
        return report

    def job_at_server(self, job: str | None, fields: dict[str, Any], paths: list[str], replace: bool) -> JobReport:
        """Sends the caller's own files to the service, which joins them with its evidence on the nodes."""
        lookup = make_lookup(job, **fields)
        start_logging()
        ruleset = load_ruleset([])
        diagnosis, status = _send(UserClient(self.server or "", read_token()), lookup, paths, ruleset, replace)
        return JobReport(diagnosis, ruleset.causes, status)

    def show_node(self, node: str, since: str | None, cluster: str | None, as_json: bool) -> None:
        settings = read_settings(self.config, self.rules, self.timezone)
        period = duration_option("--since", "1h" if since is None else since)
        start_logging()
        with terminal.reserve_stdout():
            report = look_up_node(settings, node, period, cluster)
        terminal.show_result(report, render_node, as_json)


def _send(
    client: UserClient, lookup: Lookup, paths: Sequence[str], ruleset: Ruleset, replace: bool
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
    items = {item.header.source: item for item in (*named.items, *found.items)}
    # The attempt is fixed now, in case the job is requeued in the meantime.
    pinned = lookup.model_copy(update={"attempt": lookup.attempt or workload.attempt})
    if not (items or replace):
        return client.diagnose(pinned)
    log.info("sending %s: %s", plural(len(items), "file"), printable(listed(list(items), 5)))
    return client.supply(pinned, list(items.values()), replace=replace)
