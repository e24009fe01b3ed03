"""`sweep --rediagnose`: the verdicts that a change of rules flips."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.features.corrections.rediagnosis import Rediagnosis, RediagnosisReport, VerdictChange
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.cli.render.corrections import job_name
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text.wording import listed, plural, printable

_BY_DEFAULT = timedelta(days=7)

log = logging.getLogger(__name__)


def run(
    config: Config,
    rules: Sequence[Path],
    since: timedelta | None,
    *,
    rediagnose: bool,
    dry_run: bool,
    watch: bool,
    as_json: bool,
    quiet: bool,
) -> None:
    if not rediagnose:
        raise WrongCall("--dry-run goes with --rediagnose")
    if watch:
        raise WrongCall("--rediagnose runs once; leave out --watch")
    results, start = sys.stdout, datetime.now(UTC) - (_BY_DEFAULT if since is None else since)

    def show(flip: VerdictChange) -> None:
        if as_json or not quiet:
            print(to_json(flip, indent=None) if as_json else _line(flip), file=results, flush=True)

    with redirect_stdout(sys.stderr):  # a site's rule may print
        found = Rediagnosis(config, rules, Database(config.database())).run(start, dry_run=dry_run, on_flip=show)
    _tell(found, start)


def _line(flip: VerdictChange) -> str:
    text = f"Job {job_name(flip.job_id, flip.attempt, flip.cluster)}: {flip.old} -> {flip.new}"
    text += " (from kept evidence)" if flip.evidence == "kept" else ""
    if (word := flip.correction) and word.ruling:
        stance = "agrees with" if flip.operator == "agrees" else "CONTRADICTS"
        text += f"; {stance} {word.ruling.verdict}, as {word.kind} by {word.author}"
    return printable(text)


def _tell(found: RediagnosisReport, start: datetime) -> None:
    by_reason = defaultdict(list)
    for each in found.not_judged:
        by_reason[each.reason].append(str(each.job_id))
    for reason, jobs in by_reason.items():
        log.warning("%s", printable(f"{plural(len(jobs), 'job')} not judged ({listed(jobs, 5)}): {reason}"))
    stances = [flip.operator for flip in found.flips if flip.operator]
    operators = f" ({stances.count('agrees')} with operators, {stances.count('contradicts')} against)" * bool(stances)
    stored = "nothing" if found.dry_run else f"{sum(flip.stored_as is not None for flip in found.flips):,}"
    flipped = f"{plural(len(found.flips), 'verdict')} {'would flip' if found.dry_run else 'flipped'}{operators}"
    log.info("since %s UTC, %s and %s stayed; stored %s", f"{start:%Y-%m-%d %H:%M}", flipped, found.unchanged, stored)
