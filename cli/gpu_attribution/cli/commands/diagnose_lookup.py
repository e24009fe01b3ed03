"""`diagnose --job` and `diagnose --node`, which ask the scheduler, the collectors and the store."""

import logging
from pathlib import Path
from typing import Any

from gpu_attribution.blueprint.runtime.trials import overriding_variables
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.blueprint.views.lookups import look_up_job, look_up_node
from gpu_attribution.cli.render import terminal
from gpu_attribution.cli.render.node import render_node
from gpu_attribution.cli.settings import config_file, duration_option, make_lookup, read_settings, start_logging
from gpu_attribution.engine.model.diagnosis import to_json

log = logging.getLogger(__name__)


def diagnose_by_id(
    job: str | None,
    fields: dict[str, Any],
    config: Path | None,
    rules: list[Path] | None,
    timezone: str | None,
    *,
    explain: bool,
    store: bool,
) -> JobReport:
    lookup = make_lookup(job, **fields | {"refresh": fields["refresh"] or explain or store})
    settings = read_settings(config, rules, timezone)
    # A flag or variable that may give another verdict than the service's makes this call a trial.
    flags = {"--rules": rules, "--timezone": timezone, "--explain in place of [engine]": explain and settings.engine}
    overrides = [name for name, given in flags.items() if given] + overriding_variables(settings, config_file(config))
    is_trial = bool(overrides) and not store
    if explain or rules:  # a remote engine returns no events, and does not have these rules
        settings = settings.model_copy(update={"engine": None})
    start_logging()
    report = look_up_job(settings, lookup, trial=is_trial)
    if is_trial:
        log.info("job %s: a trial with %s, so nothing is stored without --store", lookup.job_id, ", ".join(overrides))
    return report


def show_node(
    node: str,
    since: str | None,
    cluster: str | None,
    as_json: bool,
    config: Path | None,
    rules: list[Path] | None,
    timezone: str | None,
) -> None:
    settings = read_settings(config, rules, timezone)
    period = duration_option("--since", "1h" if since is None else since)
    start_logging()
    with terminal.reserve_stdout():
        report = look_up_node(settings, node, period, cluster)
    if as_json:
        print(to_json(report))
    else:
        terminal.show(render_node(report, terminal.width()))
