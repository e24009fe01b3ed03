"""Finds the recurring lines that ended jobs but that no signature knows, and drafts a signature for each."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import tomli_w

from gpu_attribution.blueprint.core.logql import escape_regex
from gpu_attribution.blueprint.core.periods import as_datetime
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.search import AttemptRow, unexplained_attempts, with_engine_diagnoses
from gpu_attribution.engine import cache
from gpu_attribution.engine.model.diagnosis import UNRECOGNISED
from gpu_attribution.engine.text.masking import MASK
from gpu_attribution.engine.text.patterns import MIN_TRIGGER_BYTES
from gpu_attribution.rules.parsers.prefixes import split_prefix

_WILDCARD = "<*>"
# The root of a job that exited with an error code after a line that no signature knows.
_LAST_LINE = "last-line"
NO_CAUSE_YET = "FILL-IN"
# Only the latest attempts are read, so that the cost does not grow with the store.
_MAX_ATTEMPTS = 5000
_MAX_EXAMPLES = 3
_MAX_LINE_LENGTH, _MAX_FIXED_PARTS = 400, 16
# A line's variable parts: masked or unreadable text, quotes, paths, URLs, and words with a digit.
_VARIABLE = re.compile(
    rf"{re.escape(MASK)}|\ufffd+"
    r"""|(?<!\w)'[^']{0,200}'(?!\w)|"[^"]{0,200}\""""
    r"""|(?:\b[a-z]\w*:/|(?<![\w/])[.~]{0,2})/[^\s,;'"()\[\]]*[^\s,;:.'"()\[\]]"""
    r"|(?<![\w.-])(?=(?:\w+[.:-])*?\w*?\d)\w+(?:[.:-]\w+)*"
)
# An exception's name identifies the failure, so it stays fixed even if it has digits.
_EXCEPTION_NAME = re.compile(r"[\w.]*(?:Error|Exception)")


class Shape(NamedTuple):
    """The fixed parts of a line. Its repr goes into the id of a drafted signature."""

    # The fixed text, with a variable part between each two.
    parts: tuple[str, ...]
    of_a_node: bool

    def __str__(self) -> str:
        return _WILDCARD.join(self.parts)


def line_shape(line: str) -> Shape:
    prefix, text = split_prefix(line)
    if len(text) > _MAX_LINE_LENGTH or text.endswith(" ..."):
        text = text[:_MAX_LINE_LENGTH].removesuffix(" ...").rpartition(" ")[0] or text[:_MAX_LINE_LENGTH]
    text = " ".join(text.replace("\0", "\ufffd").split())
    marked = _VARIABLE.sub(lambda match: match[0] if _EXCEPTION_NAME.fullmatch(match[0]) else "\0", text)
    # A list is one variable part, however long it is.
    parts = re.split(r"\0(?:[ ,;/]*\0)*", marked)
    return Shape(tuple(parts[:_MAX_FIXED_PARTS]), prefix.is_kernel)


def draft_signature(shape: Shape, examples: Sequence[str], cause: str | None) -> str | None:
    """A signature as TOML. None if the lines have too little fixed text to be found by."""
    words = re.findall(r"[A-Za-z]{2,}", " ".join(shape.parts))
    if max(map(len, " ".join(shape.parts).split()), default=0) < MIN_TRIGGER_BYTES or not words:
        return None
    parts = [part for part in shape.parts if part.strip()]
    spaces = r"\s+" if any(re.search(r"\s\s|\t", each) for each in examples) else " "
    pattern = ".+?".join(spaces.join(map(escape_regex, part.split())) for part in parts)
    signature: dict[str, object] = {
        "id": f"site-{'-'.join(words[:5]).lower()[:50]}-{cache.digest(repr(shape).encode())[:4]}",
        "pattern": pattern,
        "role": "cause",
        "cause": cause or NO_CAUSE_YET,
    }
    if shape.of_a_node:
        signature["log"] = "node"
    signature["summary"] = "...".join(shape.parts)[:160].replace("{", "{{").replace("}", "}}")
    signature["matches"] = list(examples)
    return f"[[signature]]\n{tomli_w.dumps(signature)}"


@dataclass(frozen=True, kw_only=True)
class Example:
    """One job that printed the line."""

    cluster: str | None
    job_id: str
    diagnosis_id: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An error line that no signature knows, with a draft of one."""

    line: str
    # The attempts of a requeued job count once.
    jobs: int
    users: int
    first_time: datetime
    last_time: datetime
    # The causes that operators gave for these jobs, each with the number of attempts.
    corrected_to: dict[str, int]
    examples: list[Example]
    signature: str | None


@dataclass(frozen=True, kw_only=True)
class Unrecognised:
    attempts_read: int
    # The attempts that show no unrecognised error line.
    attempts_without_lines: int
    # Whether older attempts were left out.
    truncated: bool
    items: list[Candidate]


def find_unrecognised(database: Database, since: float, cluster: str | None, limit: int, min_jobs: int) -> Unrecognised:
    """The unrecognised lines that ended the most jobs."""
    rows = unexplained_attempts(database, int(since), cluster, _MAX_ATTEMPTS + 1)
    printed: defaultdict[Shape, list[tuple[AttemptRow, str]]] = defaultdict(list)
    read = without_lines = 0
    for row, diagnosis in with_engine_diagnoses(database, rows[:_MAX_ATTEMPTS]):
        if diagnosis.cause != "unknown" and all(each.name != _LAST_LINE for each in diagnosis.symptoms):
            continue
        read += 1
        # With low confidence, the last line does not even look like an error.
        names = (UNRECOGNISED,) if diagnosis.confidence == "low" else (_LAST_LINE,)
        symptoms = [each for each in diagnosis.symptoms if each.name in names]
        lines = [evidence.text for each in symptoms for evidence in each.evidence]
        if not lines:
            without_lines += 1
        for shape, text in {line_shape(text): text for text in lines}.items():
            printed[shape].append((row, text))
    jobs = {shape: len({(row.cluster, row.job_id) for row, _ in lines}) for shape, lines in printed.items()}
    users = {shape: len({row.user_name for row, _ in lines if row.user_name}) for shape, lines in printed.items()}
    recurring = [shape for shape in printed if jobs[shape] >= min_jobs]
    recurring.sort(key=lambda shape: (-jobs[shape], -users[shape], shape))
    return Unrecognised(
        attempts_read=read,
        attempts_without_lines=without_lines,
        truncated=len(rows) > _MAX_ATTEMPTS,
        items=[_candidate(shape, printed[shape], jobs[shape], users[shape]) for shape in recurring[:limit]],
    )


def _candidate(shape: Shape, lines: Sequence[tuple[AttemptRow, str]], jobs: int, users: int) -> Candidate:
    causes = Counter(
        row.cause for row, _ in lines if row.engine_cause and row.cause not in ("unknown", row.engine_cause)
    )
    agreed = next(iter(causes)) if len(causes) == 1 else None
    examples: dict[str, Example] = {}
    for row, text in lines:
        if text not in examples and len(examples) < _MAX_EXAMPLES:
            cluster, diagnosis_id = row.cluster or None, str(row.diagnosis_id)
            examples[text] = Example(cluster=cluster, job_id=row.job_id, diagnosis_id=diagnosis_id, text=text)
    return Candidate(
        line=str(shape),
        jobs=jobs,
        users=users,
        first_time=as_datetime(min(row.time for row, _ in lines)),
        last_time=as_datetime(max(row.time for row, _ in lines)),
        corrected_to=dict(causes.most_common()),
        examples=list(examples.values()),
        signature=draft_signature(shape, list(examples), agreed),
    )
