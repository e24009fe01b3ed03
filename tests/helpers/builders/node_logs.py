"""A job whose CUDA error on gpu-2 only that node's kernel log explains, and the lines for such logs."""

import gzip
import os
from datetime import UTC, datetime

from helpers.fakes.slurm import NOW
from helpers.support import OFF_THE_BUS

END = NOW - 600
FAILED = END - 20
HOUR, DAY = 3600, 86400
BLAMED = ("gpu.off_bus", ["gpu-2"], ["gpu-2"])
UNEXPLAINED = ("app.cuda_error", [], [])
BOOT = "kernel: Linux version 6.8.0-1021-nvidia (buildd@builder) (gcc 13.2.0) #24 SMP"
XID = f"kernel: {OFF_THE_BUS}"
NO_GPU = "RuntimeError: No CUDA GPUs are available"


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def line(seconds, text="systemd[1]: Started Session 4 of user root.", host="gpu-2"):
    return f"{at(seconds).isoformat()} {host} {text}"


def classic(seconds, text="systemd[1]: Started Session 4 of user root.", host="gpu-2"):
    """With no year and no zone."""
    return f"{at(seconds):%b %e %H:%M:%S} {host} {text}"


def add_job(slurm, end=END, error="RuntimeError: CUDA error: unspecified launch failure", nodes="gpu-2"):
    log = [f"[{at(end - 20).isoformat()}] [rank0]: {error}"]
    slurm.add("1", end=end, log=log, NodeList=nodes, AllocTRES="gres/gpu=8")


def packed(slurm, name, lines, modified=NOW):
    path = slurm.write(name, lines)
    path.write_bytes(gzip.compress(path.read_bytes()))
    os.utime(path, (modified, modified))


def blame(diagnosis):
    drains = [action.node for action in diagnosis.actions if action.kind == "drain_node"]
    return diagnosis.cause, list(diagnosis.responsible_nodes), drains


def root_line(diagnosis):
    evidence = diagnosis.symptoms[0].evidence[0]
    return os.path.basename(evidence.source), evidence.line  # noqa: PTH119
