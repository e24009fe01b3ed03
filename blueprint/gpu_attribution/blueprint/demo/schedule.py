"""Places a month of jobs on nodes and numbers them, as the scheduler would have."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from random import Random

from gpu_attribution.blueprint.core.periods import DAY
from gpu_attribution.blueprint.demo import example, scenarios, submissions
from gpu_attribution.blueprint.demo.clusters import GPUS_PER_TRAY, LARGE, SMALL, Calendar
from gpu_attribution.blueprint.demo.jobs import DemoJob
from gpu_attribution.blueprint.demo.submissions import RunPlan, Submission

_SEED = 72
_REPAIR = timedelta(hours=10)
_REQUEUE_DELAY = timedelta(minutes=11)
_TIME_TO_LAUNCH = timedelta(seconds=50)
_QUEUE_WAITS = tuple(timedelta(hours=hours) for hours in (0, 1, 3, 8, 20, 40))


def month(now: datetime) -> list[DemoJob]:
    """Returns every attempt except the NVLink example, for which nodes and a job id are left. `now` is in UTC."""
    scheduler = _Scheduler(now)
    scripted = {submission: scheduler.place(submission, _QUEUE_WAITS[:1]) for submission in submissions.SCRIPTED}
    # Small jobs go last, or they would leave no rack whole.
    ordinary = sorted(submissions.random_submissions(now, Random(_SEED)), key=lambda submission: -submission.size)
    jobs = [*scripted.values(), *(scheduler.place(submission, _QUEUE_WAITS) for submission in ordinary)]
    jobs = sorted(filter(None, jobs), key=lambda attempts: attempts[0].start)

    large, small = ([each for each in jobs if each[0].project.cluster is cluster] for cluster in (LARGE, SMALL))
    earlier = [attempts for attempts in small if attempts[0].start < example.window(now)[0]]
    return [
        *_assign_ids(large, submissions.HEADLINE_ID - large.index(scripted[submissions.HEADLINE])),
        *_assign_ids(earlier, example.JOB_ID - len(earlier)),
        *_assign_ids(small[len(earlier) :], example.JOB_ID + 1),
    ]


def _assign_ids(jobs: list[list[DemoJob]], first: int) -> Iterator[DemoJob]:
    return (replace(job, id=number) for number, attempts in enumerate(jobs, first) for job in attempts)


class _Scheduler:
    def __init__(self, now: datetime) -> None:
        self._now = now
        self._random = Random(_SEED)
        self._calendar = Calendar(now - timedelta(days=submissions.DAYS))
        start, end = example.window(now)
        self._calendar.book(example.NODES, start, end)
        self._calendar.book([example.BROKEN_NODE], end, now)

    def place(self, submission: Submission, waits: tuple[timedelta, ...]) -> list[DemoJob]:
        """Returns those of the submission's attempts that found free nodes and have ended."""
        project, attempts = submission.project, list[DemoJob]()
        name, user = self._random.choice(project.names), self._random.choice(project.users)
        rack = self._random.randrange(len(project.cluster.racks))
        ready = self._now - timedelta(seconds=round(submission.days_ago * DAY))
        for number, run in enumerate(submission.runs, 1):
            rack = project.cluster.rack_of(run.node) if run.node else rack
            options = (self._find_room(submission, run, ready + wait, rack) for wait in waits)
            room = next(filter(None, options), None)
            if not room:
                break
            nodes, start, end = room
            with_syslog = [node for node in nodes if node not in submissions.NODES_WITHOUT_SYSLOG]
            job = DemoJob(
                attempt=number,
                project=project,
                name=name,
                user=user,
                nodes=nodes,
                start=start,
                end=end,
                scenario=run.scenario,
                node=run.node or self._random.choice(with_syslog or nodes),
                gpu=self._random.randrange(GPUS_PER_TRAY) if run.gpu is None else run.gpu,
                survived=run.survived,
            )
            job = self._apply_logging_outages(job)
            self._calendar.book(nodes, start, end)
            self._calendar.book(job.broken, end, end + _REPAIR)
            attempts.append(job)
            ready = end + _REQUEUE_DELAY
        return attempts

    def _find_room(
        self, submission: Submission, run: RunPlan, start: datetime, rack: int
    ) -> tuple[tuple[str, ...], datetime, datetime] | None:
        healthy = _TIME_TO_LAUNCH if run.scenario.at_launch else timedelta(seconds=round(run.hours * 3600))
        end = start + healthy + timedelta(seconds=run.scenario.seconds_after_fault)
        if end > self._now:
            return None
        # A node that breaks must not be booked for a job that starts before its repair ends.
        until = end + _REPAIR if run.scenario.broken_nodes else end
        cluster = submission.project.cluster
        nodes = self._calendar.find(cluster, submission.size, start, until, near=rack, including=run.node)
        return (nodes, start, end) if nodes else None

    def _apply_logging_outages(self, job: DemoJob) -> DemoJob:
        """Without the kernel log, a hardware fault looks like an unexplained stall, and a survived one is unseen."""
        began, ended = (self._now - ago for ago in submissions.LOKI_OUTAGE)
        without_syslog = submissions.NODES_WITHOUT_SYSLOG.intersection(job.nodes)
        job = replace(job, without_syslog=without_syslog, loki_down=began <= job.end <= ended)
        if job.loki_down and job.scenario in scenarios.HARDWARE_FAULTS:
            job = replace(job, scenario=scenarios.UNEXPLAINED_STALL)
        return replace(job, survived=None) if job.loki_down or job.distant_node in job.without_syslog else job
