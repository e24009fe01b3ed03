"""Tells from the names of log files which job each belongs to."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from gpu_attribution.blueprint.evidence.files.survey import without_compression

_ID = r"(?P<id>[1-9]\d*(?:_\d+)?)"
_CERTAIN = re.compile(rf"slurm[-_]{_ID}\b.*|(?P<submitit>\d+(?:_\d+)?)_\d+_log\.(?:out|err)|.*\.[oe](?P<pbs>\d{{3,}})")
_LIKELY = re.compile(r"(?P<stem>.*?[-_.]|)(?P<id>\d+(?:_\d+)?)\.(?:out|err)")
_COUNTS_SOMETHING_ELSE = re.compile(
    r"(?:\b|_)(?:rank|node|worker|task|gpu|host|pid|step|part|shard)s?(?:\b|_)", re.IGNORECASE
)
_NUMBER = re.compile(r"(?<![\dA-Za-z])\d+(?:_\d+)?(?![\dA-Za-z])")
_DATE = re.compile(r"20\d\d[01]\d[0-3]\d")
_RESTART_FOLDER = re.compile(r"(?P<run>(?:.*/)?)(?P<folder>attempt_(?P<number>\d{1,6}))/")
_SMALLEST_LIKELY_ID = 1000
_MOST_FORMS = 64


def jobs_in_names(names: Sequence[str], known: Collection[str], *, guess: bool) -> dict[str, str]:
    """The job id in each name that has one: Slurm's usual forms, any of the `known` ids, or a likely `guess`."""
    jobs: dict[str, str] = {}
    series: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        parts = without_compression(name).split("/")
        tokens = (token for part in reversed(parts) for token in _NUMBER.findall(part))
        if match := _CERTAIN.fullmatch(parts[-1]):
            jobs[name] = match["id"] or match["submitit"] or match["pbs"]
        elif token := next((token for token in tokens if token in known and len(token) > 3), None):
            jobs[name] = token
        elif guess and (match := _LIKELY.fullmatch(parts[-1])) and not _COUNTS_SOMETHING_ELSE.search(match["stem"]):
            series[match["stem"]][name] = match["id"]
    for members in series.values():
        numbers = [number.partition("_")[0] for number in members.values()]
        if all(
            number[0] != "0" and int(number) >= _SMALLEST_LIKELY_ID and not _DATE.match(number) for number in numbers
        ):
            jobs |= members
    return jobs


def named_alike(names: Sequence[str], job: str) -> dict[str, str]:
    """Files named as one of the job's own, but for another number where its id stands, with that number."""
    own = re.compile(rf"(?<![\dA-Za-z]){re.escape(job)}(?![\dA-Za-z])")
    forms = {r"(\d+(?:_\d+)?)".join(map(re.escape, own.split(name, 1))) for name in names if own.search(name)}
    if len(job) < len(str(_SMALLEST_LIKELY_ID)) or not forms:
        return {}
    alike = re.compile("|".join(sorted(forms)[:_MOST_FORMS]))
    return {name: match[match.lastindex or 0] for name in names if (match := alike.fullmatch(name))}


def earlier_restarts(names: Sequence[str]) -> dict[str, str]:
    """torchrun --log-dir keeps each restart in a folder of its own; these files are in any but the last."""
    matches = [match for name in names if (match := _RESTART_FOLDER.match(name))]
    last: dict[str, int] = {}
    for match in matches:
        last[match["run"]] = max(last.get(match["run"], 0), int(match["number"]))
    return {match.string: match["folder"] for match in matches if int(match["number"]) < last[match["run"]]}


def same_job(one: str, other: str) -> bool:
    """An array or a heterogeneous job takes in each of its parts."""
    return one == other or other == re.split(r"[_+]", one)[0] or one == re.split(r"[_+]", other)[0]
