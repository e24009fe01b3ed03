"""A fictional job's evidence, as the collectors would hand it over: its output from a file, and syslog from Loki."""

from gpu_attribution.blueprint.demo import job_faults
from gpu_attribution.blueprint.demo.clusters import GPUS_PER_TRAY
from gpu_attribution.blueprint.demo.jobs import DemoJob, LogWriter
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.engine import Coverage

_NOT_READ = Coverage(collector="job_files", status="empty", error="skipped: the job succeeded")
_LOKI_DOWN = Coverage(collector="loki", status="error", error="503 Service Unavailable: too many unhealthy instances")
_LARGE_JOB, _RESTARTED = 64, 0.2


def make_evidence(job: DemoJob) -> EvidenceSet:
    # The sweep reads no logs of a small success. One with an aside stands for a job that somebody asked about.
    succeeds = job.scenario is job_faults.SUCCESS
    if succeeds and not job.aside and len(job.nodes) < _LARGE_JOB:
        return EvidenceSet(_record(job), (), (_NOT_READ,))
    logs = LogWriter(job)
    logs.begin(restarts=succeeds and not job.aside and logs.random.random() < _RESTARTED)
    if job.aside:
        job.aside.write(logs)
    job.scenario.write(logs)

    pieces, coverage = [], []
    path = f"/lustre/logs/{job.user}/slurm-{job.id}.out"
    if job.scenario is job_faults.NO_LOG:
        coverage.append(Coverage(collector="job_files", status="empty", error=f"no log at {path}"))
    else:
        pieces.append(EvidenceItem.of_text(Header(source=path, collector="job_files"), logs.output_text()))
        coverage.append(Coverage(collector="job_files", status="ok"))
    if job.loki_down:
        coverage.append(_LOKI_DOWN)
    else:
        for node, text in logs.syslog_texts().items():
            header = Header(source=f"loki/syslog/{node}", node=node, first_line=None, collector="loki")
            pieces.append(EvidenceItem.of_text(header, text))
        coverage.append(Coverage(collector="loki", status="ok", missing_nodes=tuple(sorted(job.unheard))))
    return EvidenceSet(_record(job), pieces, coverage)


def _record(job: DemoJob) -> JobFile:
    return JobFile(
        id=str(job.id),
        attempt=job.attempt,
        cluster=job.project.cluster.name,
        scheduler="slurm",
        name=job.name,
        user=job.user,
        account=job.project.account,
        partition=job.project.partition,
        state=job.scenario.state,
        exit_code=int(job.scenario.state == "FAILED"),
        start=job.start,
        end=job.end,
        nodes=job.nodes,
        gpus_per_node=GPUS_PER_TRAY,
    )
