"""Works out from the name of a log file which job it belongs to."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from gpu_attribution.blueprint.evidence.files.survey import without_compression

_ID = r"(?P<id>[1-9]\d*(?:_\d+)?)"
# The default names of Slurm, submitit and PBS.
_DEFAULT_NAME = re.compile(
    rf"slurm[-_]{_ID}\b.*|(?P<submitit>\d+(?:_\d+)?)_\d+_log\.(?:out|err)|.*\.[oe](?P<pbs>\d{{3,}})"
)
_NUMBERED_NAME = re.compile(r"(?P<stem>.*?[-_.]|)(?P<id>\d+(?:_\d+)?)\.(?:out|err)")
_COUNTS_SOMETHING_ELSE = re.compile(
    r"(?:\b|_)(?:rank|node|worker|task|gpu|host|pid|step|part|shard)s?(?:\b|_)", re.IGNORECASE
)
_NUMBER = re.compile(r"(?<![\dA-Za-z])\d+(?:_\d+)?(?![\dA-Za-z])")
_DATE = re.compile(r"20\d\d[01]\d[0-3]\d")
_RESTART_FOLDER = re.compile(r"(?P<run>(?:.*/)?)(?P<folder>attempt_(?P<number>\d{1,6}))/")
# A shorter number in a name more likely counts something else.
_MIN_ID_DIGITS = 4
_MAX_NAME_PATTERNS = 64


def find_job_ids(names: Sequence[str], known: Collection[str], *, guess: bool) -> dict[str, str]:
    """The job id in each name that has one: a scheduler's default name, one of the `known` ids, or else a `guess`."""
    jobs: dict[str, str] = {}
    guesses_by_stem: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        parts = without_compression(name).split("/")
        numbers = (number for part in reversed(parts) for number in _NUMBER.findall(part))
        if match := _DEFAULT_NAME.fullmatch(parts[-1]):
            jobs[name] = match["id"] or match["submitit"] or match["pbs"]
        elif job := next((number for number in numbers if number in known and len(number) >= _MIN_ID_DIGITS), None):
            jobs[name] = job
        elif guess:
            match = _NUMBERED_NAME.fullmatch(parts[-1])
            if match and not _COUNTS_SOMETHING_ELSE.search(match["stem"]):
                guesses_by_stem[match["stem"]][name] = match["id"]
    for guesses in guesses_by_stem.values():
        if all(map(_looks_like_a_job_id, guesses.values())):
            jobs |= guesses
    return jobs


def _looks_like_a_job_id(text: str) -> bool:
    number = text.partition("_")[0]
    return len(number) >= _MIN_ID_DIGITS and number[0] != "0" and not _DATE.match(number)


def find_ids_in_similar_names(names: Sequence[str], job: str) -> dict[str, str]:
    """For each name that differs from one of the job's own only in the id, the id that it has."""
    own_id = re.compile(rf"(?<![\dA-Za-z]){re.escape(job)}(?![\dA-Za-z])")
    patterns = {r"(\d+(?:_\d+)?)".join(map(re.escape, own_id.split(name, 1))) for name in names if own_id.search(name)}
    if len(job) < _MIN_ID_DIGITS or not patterns:
        return {}
    similar = re.compile("|".join(sorted(patterns)[:_MAX_NAME_PATTERNS]))
    return {match.string: match[match.lastindex or 0] for match in map(similar.fullmatch, names) if match}


def find_earlier_restarts(names: Sequence[str]) -> dict[str, str]:
    """The files in any but the last of the attempt_N folders of `torchrun --log-dir`, each with its folder."""
    matches = list(filter(None, map(_RESTART_FOLDER.match, names)))
    last: dict[str, int] = {}
    for match in matches:
        last[match["run"]] = max(last.get(match["run"], 0), int(match["number"]))
    return {match.string: match["folder"] for match in matches if int(match["number"]) < last[match["run"]]}


def is_same_job(one: str, other: str) -> bool:
    """The id of an array or of a heterogeneous job also matches each of its parts."""
    return one == other or other == re.split(r"[_+]", one)[0] or one == re.split(r"[_+]", other)[0]
