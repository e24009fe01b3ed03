"""Places a month of jobs on nodes and numbers them, as the scheduler would have."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from random import Random

from gpu_attribution.blueprint.demo import example, job_faults, node_faults, random_jobs, scripted_jobs
from gpu_attribution.blueprint.demo.clusters import GPUS_PER_TRAY, LARGE, SMALL, Calendar
from gpu_attribution.blueprint.demo.jobs import DemoJob
from gpu_attribution.blueprint.demo.scripted_jobs import PlannedRun, Submission

_SEED = 72
_REPAIR = timedelta(hours=10)
_REQUEUE_DELAY = timedelta(minutes=11)
_TIME_TO_LAUNCH = timedelta(seconds=50)
_QUEUE_WAITS = tuple(timedelta(hours=hours) for hours in (0, 1, 3, 8, 20, 40))


def month(now: datetime) -> list[DemoJob]:
    """Every attempt but the NVLink example, for which room and a job id are left. `now` is in UTC."""
    scheduler = _Scheduler(now)
    told = {episode: scheduler.place(episode, _QUEUE_WAITS[:1]) for episode in scripted_jobs.EPISODES}
    # Small jobs go last, or they would leave no rack whole.
    ordinary = sorted(random_jobs.submissions(now, Random(_SEED)), key=lambda episode: -episode.size)
    jobs = [*told.values(), *(scheduler.place(episode, _QUEUE_WAITS) for episode in ordinary)]
    jobs = sorted(filter(None, jobs), key=lambda attempts: attempts[0].start)

    large, small = ([each for each in jobs if each[0].project.cluster is cluster] for cluster in (LARGE, SMALL))
    earlier = [attempts for attempts in small if attempts[0].start < example.window(now)[0]]
    return [
        *_numbered(large, scripted_jobs.HEADLINE_ID - large.index(told[scripted_jobs.HEADLINE])),
        *_numbered(earlier, example.JOB_ID - len(earlier)),
        *_numbered(small[len(earlier) :], example.JOB_ID + 1),
    ]


def _numbered(jobs: list[list[DemoJob]], first: int) -> Iterator[DemoJob]:
    return (replace(job, id=number) for number, attempts in enumerate(jobs, first) for job in attempts)


class _Scheduler:
    def __init__(self, now: datetime) -> None:
        self._now = now
        self._random = Random(_SEED)
        self._calendar = Calendar(now - timedelta(days=random_jobs.DAYS))
        start, end = example.window(now)
        self._calendar.book(example.NODES, start, end)
        self._calendar.book([example.BROKEN_NODE], end, now)

    def place(self, episode: Submission, waits: tuple[timedelta, ...]) -> list[DemoJob]:
        """The attempts that found room and have ended."""
        project, attempts = episode.project, list[DemoJob]()
        name, user = self._random.choice(project.names), self._random.choice(project.users)
        rack = self._random.randrange(len(project.cluster.racks))
        ready = self._now - timedelta(seconds=round(episode.days_ago * 86400))
        for number, run in enumerate(episode.runs, 1):
            rack = project.cluster.rack_of(run.node) if run.node else rack
            rooms = (self._room(episode, run, ready + wait, rack) for wait in waits)
            if not (room := next(filter(None, rooms), None)):
                break
            nodes, start, end = room
            job = DemoJob(
                attempt=number,
                project=project,
                name=name,
                user=user,
                nodes=nodes,
                start=start,
                end=end,
                scenario=run.scenario,
                node=run.node or self._random.choice([n for n in nodes if n not in scripted_jobs.UNHEARD] or nodes),
                gpu=self._random.randrange(GPUS_PER_TRAY) if run.gpu is None else run.gpu,
                aside=run.aside,
            )
            job = self._as_collected(job)
            self._calendar.book(nodes, start, end)
            self._calendar.book(job.broken, end, end + _REPAIR)
            attempts.append(job)
            ready = end + _REQUEUE_DELAY
        return attempts

    def _room(
        self, episode: Submission, run: PlannedRun, start: datetime, rack: int
    ) -> tuple[tuple[str, ...], datetime, datetime] | None:
        healthy = _TIME_TO_LAUNCH if run.scenario.at_launch else timedelta(seconds=round(run.hours * 3600))
        end = start + healthy + timedelta(seconds=run.scenario.lingers)
        if end > self._now:
            return None
        # A node that breaks must not be promised to a job that starts before its repair ends.
        until = end + _REPAIR if run.scenario.broken_nodes else end
        nodes = self._calendar.find(episode.project.cluster, episode.size, start, until, near=rack, including=run.node)
        return (nodes, start, end) if nodes else None

    def _as_collected(self, job: DemoJob) -> DemoJob:
        """What the kernel logs would have shown is lost with them."""
        began, ended = (self._now - ago for ago in scripted_jobs.LOKI_OUTAGE)
        job = replace(job, unheard=scripted_jobs.UNHEARD.intersection(job.nodes), loki_down=began <= job.end <= ended)
        if job.loki_down and job.scenario in node_faults.WEAR:
            job = replace(job, scenario=job_faults.UNEXPLAINED_STALL)
        return replace(job, aside=None) if job.loki_down or job.bystander in job.unheard else job
