"""Where a job leaves its Flight Recorder dumps and captures, and which of the files there are one attempt's."""

import contextlib
import pwd
from collections.abc import Iterator

from gpu_attribution.blueprint.collectors.local.attempt_part import LogPart
from gpu_attribution.blueprint.collectors.local.dated_log import DatedLog
from gpu_attribution.blueprint.core.connectors import Request
from gpu_attribution.blueprint.core.path_templates import PathMatch, escape_template

_BESIDE_THE_JOB = ("{work_dir}/captures-{raw_job_id}/*", "{work_dir}/traces-{raw_job_id}/*")
# PyTorch's defaults. All of a user's jobs share them, so they are read only if the job's log tells of a dump.
_DUMPS_IN_HOME = ("/.cache/torch/comm_lib_trace_rank_{rank}", "/.cache/torch/nccl_trace_rank_{rank}")
_SIGNS_OF_A_DUMP = (b"dump signal", b"preparing to dump debug info")
_TAIL_BYTES = 2**20
# A file server's clock may differ from the scheduler's.
_CLOCK_SLACK = 60


def tells_of_dumps(log: DatedLog, part: LogPart) -> bool:
    tail = log.read(max(part.start, part.end - _TAIL_BYTES), part.end)
    return any(sign in tail for sign in _SIGNS_OF_A_DUMP)


def usual_places(uid: int | None, *, dumped: bool) -> Iterator[str]:
    yield from _BESIDE_THE_JOB
    if dumped and uid is not None:
        with contextlib.suppress(KeyError):
            yield from (escape_template(pwd.getpwuid(uid).pw_dir) + name for name in _DUMPS_IN_HOME)


def if_written_by(request: Request, _: PathMatch, file: DatedLog, modified: float) -> LogPart | str:
    if modified < request.start.timestamp() - _CLOCK_SLACK:
        return ""
    if request.workload.end and modified > request.end.timestamp() + _CLOCK_SLACK:
        return "written after this attempt had ended"
    return LogPart(0, file.size)
