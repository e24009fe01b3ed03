"""The lines that no signature knows, behind the verdicts that are `unknown`, by how many jobs they ended."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import tomli_w

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.search import AttemptRow, unexplained_attempts, with_engine_diagnoses
from gpu_attribution.engine import cache
from gpu_attribution.engine.text.masking import MASK
from gpu_attribution.engine.text.patterns import MIN_TRIGGER_BYTES
from gpu_attribution.rules.parsers.prefixes import split_prefix

ANY = "<*>"
NO_CAUSE_YET = "FILL-IN"
_LONGEST_LINE, _MOST_PARTS = 400, 16
_VARIABLE = re.compile(
    rf"{re.escape(MASK)}|\ufffd+"
    r"""|(?<!\w)'[^']{0,200}'(?!\w)|"[^"]{0,200}\""""
    r"""|(?:\b[a-z]\w*:/|(?<![\w/])[.~]{0,2})/[^\s,;'"()\[\]]*[^\s,;:.'"()\[\]]"""
    r"|(?<![\w.-])(?=(?:\w+[.:-])*?\w*?\d)\w+(?:[.:-]\w+)*"
)
# The name of an exception tells one failure from another, digits and all.
_IS_A_NAME = re.compile(r"[\w.]*(?:Error|Exception)")


class Shape(NamedTuple):
    # The fixed text, with a variable part between each two.
    parts: tuple[str, ...]
    of_a_node: bool

    def __str__(self) -> str:
        return ANY.join(self.parts)


def line_shape(line: str) -> Shape:
    prefix, text = split_prefix(line)
    if len(text) > _LONGEST_LINE or text.endswith(" ..."):
        text = text[:_LONGEST_LINE].removesuffix(" ...").rpartition(" ")[0] or text[:_LONGEST_LINE]
    text = " ".join(text.replace("\0", "\ufffd").split())
    marked = _VARIABLE.sub(lambda match: match[0] if _IS_A_NAME.fullmatch(match[0]) else "\0", text)
    # A list is one variable part, however long it is.
    parts = re.split(r"\0(?:[ ,;/]*\0)*", marked)
    return Shape(tuple(parts[:_MOST_PARTS]), prefix.of_kernel)


def draft_signature(shape: Shape, examples: Sequence[str], cause: str | None) -> str | None:
    """As TOML. None if too little of the lines is fixed to find them by."""
    words = re.findall(r"[A-Za-z]{2,}", " ".join(shape.parts))
    if max(map(len, " ".join(shape.parts).split()), default=0) < MIN_TRIGGER_BYTES or not words:
        return None
    parts = [part for part in shape.parts if part.strip()]
    spaces = r"\s+" if any(re.search(r"\s\s|\t", each) for each in examples) else " "
    pattern = ".+?".join(spaces.join(map(_escaped, part.split())) for part in parts)
    signature = {
        "id": f"site-{'-'.join(words[:5]).lower()[:50]}-{cache.digest(repr(shape).encode())[:4]}",
        "pattern": pattern,
        "role": "cause",
        "cause": cause or NO_CAUSE_YET,
        **({"log": "node"} if shape.of_a_node else {}),
        "summary": "...".join(shape.parts)[:160].replace("{", "{{").replace("}", "}}"),
        "matches": list(examples),
    }
    return f"[[signature]]\n{tomli_w.dumps(signature)}"


def _escaped(word: str) -> str:
    return re.sub(r"[\\.^$*+?{}\[\]|()]", r"\\\g<0>", word)


MAX_ATTEMPTS = 5000

_AT_A_TIME, _MOST_EXAMPLES = 200, 3


@dataclass(frozen=True, kw_only=True)
class Example:
    cluster: str | None
    job_id: str
    diagnosis_id: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Candidate:
    line: str
    # The attempts of a requeued job count once.
    jobs: int
    users: int
    first_time: datetime
    last_time: datetime
    # What operators found the cause to be, in how many of them.
    corrected_to: dict[str, int]
    examples: list[Example]
    signature: str | None


@dataclass(frozen=True, kw_only=True)
class Unrecognised:
    attempts_read: int
    # Those that show no such line at all.
    attempts_without_lines: int
    # Whether earlier ones were left out.
    truncated: bool
    items: list[Candidate]


@dataclass
class _Tally:
    jobs: set[tuple[str, str]] = field(default_factory=set)
    users: set[str] = field(default_factory=set)
    times: list[int] = field(default_factory=list)
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Example] = field(default_factory=dict)

    def add(self, row: AttemptRow, text: str) -> None:
        self.jobs.add((row.cluster, row.job_id))
        self.users.update(filter(None, [row.user_name]))
        self.times.append(row.time)
        self.causes.update([row.cause] if row.cause != "unknown" else [])
        if len(self.examples) < _MOST_EXAMPLES:
            example = Example(
                cluster=row.cluster or None, job_id=row.job_id, diagnosis_id=str(row.diagnosis_id), text=text
            )
            self.examples.setdefault(text, example)


def find_unrecognised(
    database: Database,
    since: float,
    cluster: str | None,
    *,
    limit: int,
    fewest_jobs: int,
    most_jobs: int = MAX_ATTEMPTS,
) -> Unrecognised:
    """From the latest `most_jobs` such attempts, so that the cost does not grow with the store."""
    rows = unexplained_attempts(database, int(since), cluster, most_jobs + 1)
    tallies: defaultdict[Shape, _Tally] = defaultdict(_Tally)
    without_lines = 0
    for row, diagnosis in with_engine_diagnoses(database, rows[:most_jobs]):
        symptoms = [each for each in diagnosis.symptoms if each.name == "unrecognised-error"]
        lines = [evidence.text for each in symptoms for evidence in each.evidence]
        without_lines += not lines
        for shape, text in {line_shape(text): text for text in lines}.items():
            tallies[shape].add(row, text)
    recurring = [(shape, tally) for shape, tally in tallies.items() if len(tally.jobs) >= fewest_jobs]
    recurring.sort(key=lambda pair: (-len(pair[1].jobs), -len(pair[1].users), pair[0]))
    return Unrecognised(
        attempts_read=min(len(rows), most_jobs),
        attempts_without_lines=without_lines,
        truncated=len(rows) > most_jobs,
        items=[_candidate(*pair) for pair in recurring[:limit]],
    )


def _candidate(shape: Shape, tally: _Tally) -> Candidate:
    agreed = next(iter(tally.causes)) if len(tally.causes) == 1 else None
    return Candidate(
        line=str(shape),
        jobs=len(tally.jobs),
        users=len(tally.users),
        first_time=datetime.fromtimestamp(min(tally.times), UTC),
        last_time=datetime.fromtimestamp(max(tally.times), UTC),
        corrected_to=dict(tally.causes.most_common()),
        examples=list(tally.examples.values()),
        signature=draft_signature(shape, list(tally.examples), agreed),
    )
