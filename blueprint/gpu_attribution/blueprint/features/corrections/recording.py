"""Confirms, corrects and withdraws: the one path of the command and the API."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.corrections import (
    Correction,
    CorrectionKind,
    OperatorVerdict,
    Signed,
    Verdict,
    cause_family,
)
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.records import Filters, Record
from gpu_attribution.blueprint.store.corrections import Corrections
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.engine import Diagnosis, InputError, Workload
from gpu_attribution.engine.conclude.verdict import headline
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import Action, TerminalState
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import listed, natural_order, printable, shorten
from gpu_attribution.rules.advice import commands
from gpu_attribution.rules.advice.repairs import repair_actions, why_too_many
from gpu_attribution.rules.parsers.job_states import terminal_state

MAX_RANKS = 100_000


class Statement(Signed):
    """With none of `cause`, `nodes` and `ranks`, a confirmation."""

    cause: Annotated[str | None, Field(max_length=200, examples=["network.link"])] = None
    nodes: Annotated[list[str] | str | None, Field(description="Those at fault: names or a hostlist; [] for none.")] = (
        None
    )
    ranks: Annotated[list[Annotated[int, Field(ge=0, lt=10**9, strict=True)]] | None, Field(max_length=MAX_RANKS)] = (
        None
    )

    @property
    def confirms(self) -> bool:
        return self.cause is None and self.nodes is None and self.ranks is None


def confirmation_of(diagnosis: Diagnosis, ruleset: Ruleset) -> OperatorVerdict:
    cause, verdict = ruleset.causes.get(diagnosis.cause), Verdict.of(diagnosis)
    title = cause and headline(diagnosis.workload, diagnosis.terminal_state, cause, verdict.nodes, verdict.ranks)
    return OperatorVerdict(
        verdict=verdict,
        ranks_stated=bool(verdict.ranks),
        terminal_state=diagnosis.terminal_state,
        sub_domain=diagnosis.sub_domain,
        headline=printable(title or diagnosis.summary.removesuffix(".")),
        restart=diagnosis.restart,
        actions=diagnosis.actions,
    )


def correction_of(
    diagnosis: Diagnosis, statement: Statement, ruleset: Ruleset, most_drains: int | None
) -> OperatorVerdict:
    """What the statement leaves out is taken from the diagnosis, as far as it still fits."""
    workload = diagnosis.workload
    cause = _cause(diagnosis.cause if statement.cause is None else statement.cause, ruleset)
    nodes = _nodes_left(diagnosis, cause) if statement.nodes is None else _nodes(statement.nodes, workload, cause)
    if statement.ranks is not None:
        ranks = _ranks(statement.ranks, cause)
    elif (cause_family(cause.id), nodes) == (cause_family(diagnosis.cause), diagnosis.responsible_nodes):
        ranks = diagnosis.responsible_ranks
    else:
        ranks = ()
    drains, state = nodes if cause.drain else (), _state(diagnosis, cause)
    return OperatorVerdict(
        verdict=Verdict(cause=cause.id, nodes=nodes, ranks=ranks, drains=drains),
        ranks_stated=statement.ranks is not None,
        terminal_state=state,
        sub_domain=cause.sub_domain,
        headline=printable(headline(workload, state, cause, nodes, ranks)),
        restart=cause.restart,
        actions=_actions(diagnosis, cause, drains, ruleset, most_drains),
    )


def _actions(
    diagnosis: Diagnosis, cause: Cause, nodes: Sequence[str], ruleset: Ruleset, most_drains: int | None
) -> tuple[Action, ...]:
    workload, reason = diagnosis.workload, f"an operator found the cause: {cause.title}"
    drains = tuple(ruleset.advisor("drain_node", node, reason, cause.title, "high", workload) for node in nodes)
    rest = () if cause.id == "none" else (ruleset.advisor(cause.action, None, cause.advice, "", "high", workload),)
    if too_many := why_too_many(replace(diagnosis, actions=drains), most_drains):
        looks = (replace(each, command=commands.show(each.node or "", workload)) for each in drains)
        return (*(replace(each, kind="escalate", reason=too_many) for each in looks), *rest)
    # Where only other nodes were cleared, the engine's steps for a node still hold, its way back into service too.
    drained = {each.node for each in diagnosis.actions if each.kind == "drain_node" and cause.id == diagnosis.cause}
    own = [each for each in diagnosis.actions if each.node in drained.intersection(nodes)]
    new = [each for each in drains if each.node not in drained]
    return (
        *(each for each in own if each.kind == "drain_node"),
        *new,
        *rest,
        *(each for each in own if each.kind != "drain_node"),
        *(step for each in new for step in repair_actions(cause, ruleset.causes, each, workload)),
    )


def _cause(name: str, ruleset: Ruleset) -> Cause:
    if name in ruleset.causes:
        return ruleset.causes[name]
    near = difflib.get_close_matches(name.lower(), ruleset.causes, n=3)
    hint = f"did you mean {' or '.join(near)}?" if near else "`attribution rules list` shows them all"
    raise WrongCall(f"cause: none is named {shorten(name, 80)!r}; {hint}")


def _nodes_left(diagnosis: Diagnosis, cause: Cause) -> tuple[str, ...]:
    """Blame is carried over only to a cause of the same kind."""
    blamed = diagnosis.responsible_nodes
    if cause.id == diagnosis.cause or (cause.blames_node and cause_family(cause.id) == cause_family(diagnosis.cause)):
        return blamed
    if cause.blames_node and blamed:
        raise WrongCall(
            f"nodes: say which are at fault for {cause.id}, or give an empty list; so far it is {listed(blamed)}"
        )
    return ()


def _nodes(given: Sequence[str] | str, workload: Workload, cause: Cause) -> tuple[str, ...]:
    text = given if isinstance(given, str) else ",".join(given)
    try:
        names = hostlist.expand(text) if text.strip() else ()
    except InputError as error:
        raise WrongCall(f"nodes: {error}") from error
    if names and not (cause.blames_node or cause.sub_domain in ("hardware", "system_software")):
        raise WrongCall(f"nodes: {cause.id} is no node's fault; name a cause that is, or give ranks instead")
    known = set(workload.nodes)
    if strangers := [name for name in names if known and name not in known]:
        ran_on = shorten(hostlist.fold(workload.nodes), 200)
        raise WrongCall(f"nodes: job {workload.id} did not run on {listed(strangers)}, but on {ran_on}")
    return tuple(sorted(names, key=natural_order))


def _ranks(given: Sequence[int], cause: Cause) -> tuple[int, ...]:
    if given and cause.id in ("none", "ambiguous"):
        raise WrongCall(f"ranks: {cause.id} singles out no rank")
    return tuple(sorted(set(given)))


def _state(diagnosis: Diagnosis, cause: Cause) -> TerminalState:
    """A job that the scheduler calls complete has failed if it has a cause."""
    stated = terminal_state(diagnosis.workload.state)
    if cause.id != "none":
        return "fail" if diagnosis.terminal_state == "pass" else diagnosis.terminal_state
    if stated not in ("pass", "unknown"):
        raise WrongCall(
            f"cause: none is for a job that succeeded, and this one is {diagnosis.workload.state}; use unknown"
        )
    return "pass"


_MOST_ATTEMPTS = 500


def stored_attempt(database: Database, job_id: str, cluster: str | None, attempt: int | None) -> Record:
    """From the store alone, as the scheduler may have forgotten the job. It never guesses among several."""
    rows = DiagnosisSearch(database).page(Filters(job_id=job_id, cluster=cluster), _MOST_ATTEMPTS).rows
    job = f"job {shorten(job_id, 80)}"
    if not rows:
        place = f" on {cluster}" if cluster else ""
        raise UnknownJob(f"no {job}{place} is stored; `attribution diagnose --job` stores it")
    if len(clusters := sorted({row.cluster for row in rows})) > 1:
        raise WrongCall(f"there is a {job} on each of {listed(clusters, 8)}; pick one with --cluster")
    chosen = [row for row in rows if attempt in (None, row.number or 1)]
    if len(chosen) != 1:
        each = [f"attempt {row.number or 1} ({row.cause}, diagnosis {row.diagnosis_id})" for row in reversed(rows)]
        raise WrongCall(f"{job} has {listed(each, 10)}; pick one with --attempt or --diagnosis")
    return stored_diagnosis(database, chosen[0].diagnosis_id)


def stored_diagnosis(database: Database, diagnosis_id: int) -> Record:
    if record := Diagnoses(database).get(diagnosis_id):
        return record
    raise UnknownJob(f"no diagnosis has the id {diagnosis_id}")


def record_statement(
    database: Database, ruleset: Ruleset, diagnosis_id: int, statement: Statement, most_drains: int | None = None
) -> Correction:
    def decide(record: Record) -> tuple[CorrectionKind, OperatorVerdict]:
        job = f"job {record.diagnosis.workload.id}"
        if record.engine_diagnosis.terminal_state == "running":
            raise WrongCall(f"{job} had not ended at this diagnosis; a word on it now would govern however it ends")
        if not statement.confirms:
            return "corrected", correction_of(record.diagnosis, statement, ruleset, most_drains)
        if record.overruled and (standing := record.correction):
            # Whichever of the two verdicts was meant, taking the other could blame a node that was cleared.
            raise WrongCall(
                f"the engine's verdict on {job} is overruled by entry {standing.id} ({shorten(standing.byline, 120)}); "
                "withdraw that first, or state the verdict as a correction"
            )
        return "confirmed", confirmation_of(record.engine_diagnosis, ruleset)

    _require(statement, "author", *(() if statement.confirms else ("reason",)))
    return Corrections(database).add(diagnosis_id, statement, decide, ruleset.causes)


def withdraw(database: Database, ruleset: Ruleset, correction_id: int, signed: Signed) -> Correction:
    _require(signed, "author")
    return Corrections(database).withdraw(correction_id, signed, ruleset.causes)


def _require(signed: Signed, *names: str) -> None:
    for name in names:
        if not getattr(signed, name):
            raise WrongCall(f"{name}: is missing")
