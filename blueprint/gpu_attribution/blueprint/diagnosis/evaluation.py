"""Scores diagnoses against labelled cases. The case format is in docs/how-to/evaluating.md."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
from gpu_attribution.engine import Diagnosis, InputError
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.model.diagnosis import Confidence
from gpu_attribution.engine.text.reading import decode


class Label(BaseModel):
    """A case's expected.toml."""

    model_config = ConfigDict(extra="forbid")

    causes: list[str] = Field(min_length=1)
    nodes: list[str] | None = None
    ranks: list[int] | None = None
    drain: bool | None = None
    why: str | None = None
    basis: str | None = None
    source: str | None = None
    licence: str | None = None
    # What the answer should tell its reader. These are kept with a case, and not scored.
    decisive: str | None = None
    location: str | None = None
    says: list[str] | None = None
    never_says: list[str] | None = None
    fix: str | None = None


@dataclass(frozen=True)
class Score:
    case: str
    # Each way in which the diagnosis differs from the label.
    faults: tuple[str, ...]
    false_blame: bool = False
    diagnosed: bool = True
    confidence: Confidence | None = None


@dataclass(frozen=True)
class LevelScore:
    """The totals of the cases that were diagnosed with one level of confidence."""

    confidence: Confidence
    total: int
    right: int
    false_blames: int


def score_by_confidence(scores: Sequence[Score]) -> list[LevelScore]:
    levels = {level: [score for score in scores if score.confidence == level] for level in get_args(Confidence)}
    return [
        LevelScore(level, len(own), sum(not score.faults for score in own), sum(score.false_blame for score in own))
        for level, own in levels.items()
    ]


def find_cases(folder: Path) -> list[Path]:
    labelled = {label.parent for label in folder.rglob("expected.toml")}
    # A case without its label is reported, rather than left out of the score.
    unlabelled = {path.parent for path in folder.rglob("input") if path.is_dir() and labelled.isdisjoint(path.parents)}
    cases = sorted(labelled | unlabelled)
    if not cases:
        raise InputError(f"{folder}: no cases; each is a folder with input/ and expected.toml")
    return cases


def score_case(case: Path, name: str, ruleset: Ruleset) -> Score:
    try:
        return score_diagnosis(name, read_label(case, ruleset), analyse_files([case / "input"], ruleset).diagnosis)
    except InputError as error:
        return Score(name, (str(error),), diagnosed=False)


def read_label(case: Path, ruleset: Ruleset) -> Label:
    path = case / "expected.toml"
    try:
        label = Label.model_validate(tomllib.loads(decode(path.read_bytes())))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: {first['loc'][0]}: {first['msg'].lower()}") from error
    if unknown := [cause for cause in label.causes if cause not in ruleset.causes]:
        raise InputError(f"{path}: unknown cause {unknown[0]!r}")
    return label


def score_diagnosis(name: str, label: Label, diagnosis: Diagnosis) -> Score:
    """A false blame is a responsible node, or advice to drain, that the label rules out."""
    blamed = set(diagnosis.responsible_nodes)
    drains = bool(diagnosis.drains)
    innocent = set() if label.nodes is None else blamed.union(diagnosis.drained_nodes).difference(label.nodes)
    faults = []
    if diagnosis.cause not in label.causes:
        faults.append(f"cause {diagnosis.cause}, expected {' or '.join(label.causes)}")
    if label.nodes is not None and blamed != set(label.nodes):
        faults.append(f"nodes {sorted(blamed)}, expected {label.nodes}")
    if label.ranks is not None and set(diagnosis.responsible_ranks) != set(label.ranks):
        faults.append(f"ranks {list(diagnosis.responsible_ranks)}, expected {label.ranks}")
    if label.drain is not None and drains != label.drain:
        faults.append("advises a drain" if drains else "advises no drain")
    if innocent - blamed:
        faults.append(f"would drain {sorted(innocent - blamed)}")
    false_blame = bool(innocent) or (drains and label.drain is False)
    return Score(name, tuple(faults), false_blame=false_blame, confidence=diagnosis.confidence)
