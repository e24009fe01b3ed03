"""Checks and records an operator's confirmation, correction or withdrawal."""

import difflib
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from gpu_attribution.blueprint.core.corrections import Correction, OperatorVerdict, Signed, Verdict, cause_family
from gpu_attribution.blueprint.core.errors import UnknownJob
from gpu_attribution.blueprint.core.records import Filters, Record
from gpu_attribution.blueprint.store.corrections import Corrections, entry_body
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.blueprint.store.search import MAX_ATTEMPTS_PER_JOB, DiagnosisSearch
from gpu_attribution.engine import Diagnosis, InputError, Workload
from gpu_attribution.engine.conclude.verdict import headline
from gpu_attribution.engine.correlate.ruleset import Ruleset
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.model.definitions import Cause
from gpu_attribution.engine.model.diagnosis import DRAIN, Action, TerminalState
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import listed, natural_order, printable, shorten
from gpu_attribution.rules.advice.repairs import escalate, repair_actions, why_too_many
from gpu_attribution.rules.parsers.job_states import terminal_state

MAX_RANKS = 100_000

_Rank = Annotated[int, Field(ge=0, lt=10**9, strict=True)]
_Nodes = Annotated[list[str] | str | None, Field(description="Those at fault: names or a hostlist; [] for none.")]


class Statement(Signed):
    """An operator's statement. Without `cause`, `nodes` and `ranks`, it confirms the verdict."""

    cause: Annotated[str | None, Field(max_length=200, examples=["network.link"])] = None
    nodes: _Nodes = None
    ranks: Annotated[list[_Rank] | None, Field(max_length=MAX_RANKS)] = None

    @property
    def confirms(self) -> bool:
        return self.cause is None and self.nodes is None and self.ranks is None


def _confirmed_verdict(diagnosis: Diagnosis, ruleset: Ruleset) -> OperatorVerdict:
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


def _corrected_verdict(
    diagnosis: Diagnosis, statement: Statement, ruleset: Ruleset, max_drains: int | None
) -> OperatorVerdict:
    """What the statement leaves out is taken from the diagnosis, as far as it still fits."""
    workload = diagnosis.workload
    cause = _checked_cause(diagnosis.cause if statement.cause is None else statement.cause, ruleset)
    if statement.nodes is None:
        nodes = _inherited_nodes(diagnosis, cause)
    else:
        nodes = _checked_nodes(statement.nodes, workload, cause)
    if statement.ranks and cause.id in ("none", "ambiguous"):
        raise WrongCall(f"ranks: {cause.id} singles out no rank")
    if statement.ranks is not None:
        ranks = tuple(sorted(set(statement.ranks)))
    elif (cause_family(cause.id), nodes) == (cause_family(diagnosis.cause), diagnosis.responsible_nodes):
        ranks = diagnosis.responsible_ranks
    else:
        ranks = ()
    drains = nodes if cause.drain else ()
    state = _terminal_state(diagnosis, cause)
    return OperatorVerdict(
        verdict=Verdict(cause=cause.id, nodes=nodes, ranks=ranks, drains=drains),
        ranks_stated=statement.ranks is not None,
        terminal_state=state,
        sub_domain=cause.sub_domain,
        headline=printable(headline(workload, state, cause, nodes, ranks)),
        restart=cause.restart,
        actions=_actions(diagnosis, cause, drains, ruleset, max_drains),
    )


def _actions(
    diagnosis: Diagnosis, cause: Cause, nodes: Sequence[str], ruleset: Ruleset, max_drains: int | None
) -> tuple[Action, ...]:
    """The corrected advice: the drains, the cause's own action, then the repair steps."""
    workload, reason = diagnosis.workload, f"an operator found the cause: {cause.title}"
    drains = tuple(ruleset.advisor(DRAIN, node, reason, cause.title, "high", workload) for node in nodes)
    general = () if cause.id == "none" else (ruleset.advisor(cause.action, None, cause.advice, "", "high", workload),)
    if too_many := why_too_many(replace(diagnosis, actions=drains), max_drains):
        return (*escalate(drains, too_many, workload), *general)
    # If the cause is unchanged, the engine's steps still hold for each node that is still blamed.
    already_drained = {each.node for each in diagnosis.drains} if cause.id == diagnosis.cause else set()
    kept = [each for each in diagnosis.actions if each.node in already_drained and each.node in nodes]
    new_drains = [each for each in drains if each.node not in already_drained]
    return (
        *(each for each in kept if each.is_drain),
        *new_drains,
        *general,
        *(each for each in kept if not each.is_drain),
        *(step for each in new_drains for step in repair_actions(cause, ruleset.causes, each, workload)),
    )


def _checked_cause(name: str, ruleset: Ruleset) -> Cause:
    if name in ruleset.causes:
        return ruleset.causes[name]
    near = difflib.get_close_matches(name.lower(), ruleset.causes, n=3)
    hint = f"did you mean {' or '.join(near)}?" if near else "`attribution rules list` shows them all"
    raise WrongCall(f"cause: none is named {shorten(name, 80)!r}; {hint}")


def _inherited_nodes(diagnosis: Diagnosis, cause: Cause) -> tuple[str, ...]:
    """If the statement names no nodes, blame carries over only to a cause of the same family."""
    blamed = diagnosis.responsible_nodes
    if cause.id == diagnosis.cause or (cause.blames_node and cause_family(cause.id) == cause_family(diagnosis.cause)):
        return blamed
    if cause.blames_node and blamed:
        raise WrongCall(
            f"nodes: say which are at fault for {cause.id}, or give an empty list; so far it is {listed(blamed)}"
        )
    return ()


def _checked_nodes(given: Sequence[str] | str, workload: Workload, cause: Cause) -> tuple[str, ...]:
    text = given if isinstance(given, str) else ",".join(given)
    try:
        names = hostlist.expand(text) if text.strip() else ()
    except InputError as error:
        raise WrongCall(f"nodes: {error}") from error
    if names and not (cause.blames_node or cause.sub_domain in ("hardware", "system_software")):
        raise WrongCall(f"nodes: {cause.id} is no node's fault; name a cause that is, or give ranks instead")
    known = set(workload.nodes)
    if foreign := [name for name in names if known and name not in known]:
        ran_on = shorten(hostlist.fold(workload.nodes), 200)
        raise WrongCall(f"nodes: job {workload.id} did not run on {listed(foreign)}, but on {ran_on}")
    return tuple(sorted(names, key=natural_order))


def _terminal_state(diagnosis: Diagnosis, cause: Cause) -> TerminalState:
    """A job that the scheduler calls complete has failed if it has a cause."""
    stated = terminal_state(diagnosis.workload.state)
    if cause.id != "none":
        return "fail" if diagnosis.terminal_state == "pass" else diagnosis.terminal_state
    if stated not in ("pass", "unknown"):
        raise WrongCall(
            f"cause: none is for a job that succeeded, and this one is {diagnosis.workload.state}; use unknown"
        )
    return "pass"


def stored_attempt(database: Database, job_id: str, cluster: str | None, attempt: int | None) -> Record:
    """Finds exactly one attempt in the store, since the scheduler may have forgotten it."""
    rows = DiagnosisSearch(database).page(Filters(job_id=job_id, cluster=cluster), MAX_ATTEMPTS_PER_JOB).rows
    job = f"job {shorten(job_id, 80)}"
    if not rows:
        place = f" on {cluster}" if cluster else ""
        raise UnknownJob(f"no {job}{place} is stored; `attribution diagnose --job` stores it")
    clusters = sorted({row.cluster for row in rows})
    if len(clusters) > 1:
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
    database: Database, ruleset: Ruleset, diagnosis_id: int, statement: Statement, max_drains: int | None = None
) -> Correction:
    def describe(record: Record) -> str:
        job = f"job {record.diagnosis.workload.id}"
        if record.engine_diagnosis.terminal_state == "running":
            raise WrongCall(f"{job} had not ended at this diagnosis; confirm or correct it once it has ended")
        if not statement.confirms:
            ruling = _corrected_verdict(record.diagnosis, statement, ruleset, max_drains)
            return entry_body(record, statement, "corrected", ruling)
        if record.overruled and (in_force := record.correction):
            # Either verdict could be meant, and a wrong guess could blame a healthy node.
            raise WrongCall(
                f"the engine's verdict on {job} is overruled by entry {in_force.id} ({shorten(in_force.byline, 120)}); "
                "withdraw that first, or state the verdict as a correction"
            )
        return entry_body(record, statement, "confirmed", _confirmed_verdict(record.engine_diagnosis, ruleset))

    if not statement.author:
        raise WrongCall("author: is missing")
    if not (statement.confirms or statement.reason):
        raise WrongCall("reason: is missing")
    return Corrections(database).add(diagnosis_id, describe, ruleset.causes)


def withdraw(database: Database, ruleset: Ruleset, correction_id: int, signed: Signed) -> Correction:
    if not signed.author:
        raise WrongCall("author: is missing")
    return Corrections(database).withdraw(correction_id, signed, ruleset.causes)
