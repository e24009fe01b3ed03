"""What the requeue hook decides, on synthetic jobs."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from gpu_attribution.blueprint.core.settings.service import HookSettings
from gpu_attribution.blueprint.runtime.requeue.controller import with_note
from gpu_attribution.blueprint.runtime.requeue.decision import (
    AttemptFailure,
    Component,
    ControllerJob,
    count_identical,
    decide,
)
from gpu_attribution.engine.model.diagnosis import Action, Diagnosis, Workload
from gpu_attribution.engine.model.sections import Performance, Training
from helpers.support import ruleset

START = datetime(2026, 1, 5, 12, tzinfo=UTC)
PART = Component(id="7", partition="batch", size=2, eligible=frozenset(["n1", "n2", "n3", "n4"]))
JOB = ControllerJob(id="7", state="COMPLETING", components=(PART,))
QUEUED = replace(JOB, restarts=1)
LISTS = (
    "confidence_reasons responsible_ranks affected_nodes symptoms alternatives actions findings coverage rules_fired"
)


def ended(state="FAILED", cause="gpu.off_bus", restart="other_nodes", nodes=("n2",), **more):
    workload = Workload(
        id="7", attempt=1, state=state, start=START, end=START + timedelta(minutes=5), nodes=("n1", "n2")
    )
    fields = dict.fromkeys(LISTS.split(), ()) | {"ruleset": "", "summary": "", "origin": None, "confidence": "high"}
    verdict = {"terminal_state": "fail", "sub_domain": "hardware", "cause": cause, "restart": restart}
    return Diagnosis(workload=workload, responsible_nodes=nodes, **verdict, **fields | more)


def decided(diagnosis, job=JOB, earlier=(), **settings):
    decision = decide(job, diagnosis, earlier, HookSettings(**settings), ruleset().causes)
    return decision.step, decision.exclude


def with_part(job=JOB, **changes):
    return replace(job, components=(replace(PART, **changes),))


@pytest.mark.parametrize("state", ["FAILED", "TIMEOUT", "OUT_OF_MEMORY"])
def test_a_nodes_fault_is_requeued_away_from_it(state):
    assert decided(ended(state)) == ("requeue", ("n2",))


@pytest.mark.parametrize("restart", ["fix_first", "unknown", "not_needed"])
def test_other_advice_is_left_alone_even_if_a_node_is_named(restart):
    assert decided(ended(restart=restart)) == ("leave", ())
    assert decided(ended("NODE_FAIL", restart=restart), QUEUED) == ("leave", ())


@pytest.mark.parametrize("state", ["CANCELLED", "CANCELLED by 1000", "COMPLETED", "PREEMPTED", "DEADLINE", "NODE_FAIL"])
def test_an_ending_that_someone_chose_stands_whatever_the_fault(state):
    assert decided(ended(state)) == ("leave", ())


@pytest.mark.parametrize(
    "change", [{"state": "CANCELLED"}, {"state": "RUNNING"}, {"is_batch": False}, {"may_requeue": False}]
)
@pytest.mark.parametrize("state", ["FAILED", "NODE_FAIL"])
def test_some_jobs_are_never_touched(state, change):
    assert decided(ended(state), replace(QUEUED, **change), max_identical=1) == ("leave", ())
    assert decided(ended(state), replace(QUEUED, **change)) == ("leave", ())


def test_only_the_listed_partitions():
    assert decided(ended(), partitions=["debug"]) == ("leave", ())
    assert decided(ended(), with_part(partition="debug,batch"), partitions=["debug"])[0] == "requeue"


def test_a_time_limit_only_by_opt_in():
    timed_out = ended("TIMEOUT", "scheduler.time_limit", "same_nodes", ())
    assert (decided(timed_out), decided(timed_out, time_limit=True)) == (("leave", ()), ("requeue", ()))


@pytest.mark.parametrize("state", ["NODE_FAIL", "PREEMPTED", "REQUEUED"])
def test_what_slurm_has_requeued_only_gains_exclusions(state):
    assert decided(ended(state), QUEUED) == ("steer", ("n2",))


def test_the_candidates_of_an_ambiguous_verdict_are_avoided_but_no_name_outside_the_job():
    drains = [Action(kind="drain_node", node=node, reason="", confidence="low", command=None) for node in ("n1", None)]
    assert decided(ended(cause="ambiguous", nodes=("switch-1",), actions=tuple(drains))) == ("requeue", ("n1",))
    assert decided(ended(cause="network.transport", nodes=())) == ("requeue", ())


@pytest.mark.parametrize(
    "change", [{"required": frozenset(["n2"])}, {"size": 4}, {"excluded": frozenset(["n3", "n4"])}]
)
def test_no_exclusion_that_would_leave_it_pending_for_ever(change):
    assert decided(ended(), with_part(**change)) == ("leave", ())
    assert decided(ended("NODE_FAIL"), with_part(QUEUED, **change)) == ("leave", ())


def test_it_may_just_fit_and_may_ask_for_a_healthy_node():
    assert decided(ended(), with_part(size=3, required=frozenset(["n1"]))) == ("requeue", ("n2",))


def test_the_parts_of_a_heterogeneous_job_need_nodes_of_their_own():
    assert decided(ended(), replace(JOB, components=(PART, PART))) == ("leave", ())


def test_it_stops_at_the_third_identical_failure_whoever_requeues():
    same = [AttemptFailure(cause="gpu.off_bus")] * 2
    assert decided(ended(), earlier=same[:1])[0] == "requeue"
    assert decided(ended(), earlier=same) == ("leave", ())
    assert decided(ended("NODE_FAIL"), QUEUED, same) == ("stop", ())


@pytest.mark.parametrize("shown", [{"performance": Performance(last_step=9)}, {"training": Training(checkpoints=1)}])
def test_progress_starts_the_count_again_but_not_the_overall_cap(shown):
    earlier = [AttemptFailure(cause="gpu.off_bus", last_step=5)] * 2
    assert decided(ended(**shown), earlier=earlier)[0] == "requeue"
    assert decided(ended(**shown), earlier=earlier, max_failures=3)[0] == "leave"


@pytest.mark.parametrize("state", ["PREEMPTED", "REQUEUED"])
def test_a_preemption_or_a_persons_requeue_is_neither_counted_nor_stopped(state):
    decision = decide(
        QUEUED, ended(state), [AttemptFailure(cause="gpu.off_bus")] * 50, HookSettings(), ruleset().causes
    )
    assert (decision.step, decision.failure) == ("steer", None)


def steps(first, last, checkpoints=0, cause="a", seconds=9000):
    return AttemptFailure(cause=cause, first_step=first, last_step=last, checkpoints=checkpoints, seconds=seconds)


@pytest.mark.parametrize(
    ("failures", "count"),
    [
        pytest.param([steps(0, 100), steps(50, 200), steps(150, 300)], 1, id="gets further"),
        pytest.param([steps(0, 100, 1), steps(50, 100), steps(50, 100)], 3, id="dies at one step"),
        pytest.param([steps(0, 100, 1)] * 3, 3, id="saves but never resumes"),
        pytest.param([steps(0, 100), steps(0, 20), steps(0, 90)], 3, id="stays short of its best"),
        pytest.param([steps(0, 100, 1), steps(50, 90, 1)], 1, id="resumes and saves again"),
        pytest.param([steps(0, 9), steps(0, 9, cause="b"), steps(0, 9)], 2, id="another cause in between"),
        pytest.param([steps(None, None, seconds=60)] * 3, 3, id="logs no steps and dies early"),
        pytest.param([steps(None, None)] * 3, 1, id="logs no steps and runs long"),
        pytest.param([steps(0, 9), steps(None, None), steps(None, None)], 3, id="hangs before its first step"),
        pytest.param([steps(None, None, cause="scheduler.time_limit")] * 3, 3, id="only sits out its time"),
        pytest.param([steps(None, None, seconds=60), steps(0, 0)], 1, id="trains for the first time"),
    ],
)
def test_identical_failures(failures, count):
    assert count_identical(failures, timedelta(hours=1), ruleset().causes) == count


def test_a_note_replaces_the_last_one_and_keeps_the_sites_text():
    assert with_note(with_note("", "first; one"), "it's second") == "attribution: it s second"
    assert with_note(with_note("project 7", "first") + "; later", "second") == "project 7; later; attribution: second"
    assert with_note('{"project": 7}', "first") is None


def test_a_job_that_failed_behind_an_exit_code_of_0_is_left_alone():
    assert decided(ended("COMPLETED")) == ("leave", ())
