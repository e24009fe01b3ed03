"""Builds small jobs, and runs the product on them."""

import io
import tempfile
from functools import cache
from pathlib import Path

import pytest

from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
from gpu_attribution.engine.extract.logs import Extractor
from gpu_attribution.engine.model.inputs import Observation, Scope
from gpu_attribution.rules.loading.catalog import load_ruleset

ROOT = Path(__file__).parents[2]
CASES = sorted(label.parent for label in (ROOT / "tests" / "cases").rglob("expected.toml"))
EXAMPLE = ROOT / "examples" / "nvlink-signal-integrity"
SHARED_DATA = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(
    not SHARED_DATA.is_dir(), reason="the public sample files are not beside the checkout"
)

DAY = "2026-03-04"
OFF_THE_BUS = "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
LINK_DOWN = "mlx5_core 0000:03:00.0 ib1: Link down"
BAD_ADDRESS = "RuntimeError: CUDA error: an illegal memory access was encountered"

ruleset = cache(load_ruleset)


def write(folder, files):
    """A file is text, bytes, or a list of lines and of lists of lines."""
    for name, content in files.items():
        if isinstance(content, list):
            content = "".join(f"{line}\n" for item in content for line in ([item] if isinstance(item, str) else item))
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def diagnose_paths(*paths, **options):
    return analyse_files(paths, ruleset(), **options).diagnosis


def diagnose(files, **options):
    with tempfile.TemporaryDirectory() as folder:
        return diagnose_paths(write(folder, files), **options)


def events_in(text, scope=None, tuning=None):
    observation = Observation(source="log", stream=io.BytesIO(text.encode()))
    return Extractor(ruleset(), scope or Scope(), tuning).extract([observation]).events


def drained(diagnosis):
    return [action.node for action in diagnosis.actions if action.kind == "drain_node"]


def verdict(diagnosis):
    return diagnosis.cause, list(diagnosis.responsible_nodes), list(diagnosis.responsible_ranks), drained(diagnosis)


def findings(diagnosis):
    return [finding.id for finding in diagnosis.findings]


def job(state="FAILED", end="12:11:00", nodes="gpu-[1-4]", more=""):
    """From 10:00 on, four nodes of four GPUs."""
    return f'id = "77"\nscheduler = "slurm"\nstate = "{state}"\nstart = {DAY}T10:00:00Z\nend = {DAY}T{end}Z\nnodes = "{nodes}"\ngpus_per_node = 4\n{more}'


def logged(time, node, sender, text):
    return f"{DAY}T{time}+00:00 {node} {sender}: {text}"


def kernel(time, node, text):
    return logged(time, node, "kernel", text)


def xid(code, detail="", gpu="0000:3b:00"):
    return f"NVRM: Xid (PCI:{gpu}): {code}, {detail}"


def link_event(link, reason):
    """An Xid 149 link-down in the layout from driver R575."""
    return xid(
        149, f"NETIR_LINK_EVT  Fatal   XC0 i0 Link {link:02} ({reason << 20 | 0x11:#010x} 0x00000000 0x00000000)"
    )


def progress(until="11:55"):
    times = [f"{hour}:{minute:02}" for hour in (10, 11, 12) for minute in range(5, 60, 10)]
    return [f"[{DAY} {time}:00] iteration {step} | lm loss: 2.5" for step, time in enumerate(times, 1) if time <= until]


def raised(rank, exception):
    prefix = "" if rank is None else f"[rank{rank}]: "
    return [
        f"{prefix}Traceback (most recent call last):",
        f'{prefix}  File "train.py", line 9, in step',
        prefix + exception,
    ]


def timeouts(ranks, time="12:10:00", operation="ALLREDUCE"):
    return [
        f"[rank{rank}]:[E304 {time}.123456789 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum=431, OpType={operation}, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600021 milliseconds before timing out."
        for rank in ranks
    ]


def nccl(time, node, text, pid=500):
    return f"[{DAY} {time}] {node}:{pid}:{pid + 9} [0] misc/socket.cc:50 NCCL WARN {text}"


def cancelled(time, why=""):
    return f"slurmstepd: error: *** JOB 77 ON gpu-1 CANCELLED AT {DAY}T{time} {why and f'DUE TO {why} '}***"


def launcher_summary(time, node, rank, code):
    return [
        f"E0304 {time}.100000 41 torch/distributed/elastic/multiprocessing/api.py:874] failed (exitcode: {code}) local_rank: 0 (pid: 900) of binary: python",
        "Root Cause (first observed failure):",
        "[0]:",
        f"  time      : {DAY}_{time}",
        f"  host      : {node}",
        f"  rank      : {rank} (local_rank: 0)",
        f"  exitcode  : {code} (pid: 900)",
    ]


def uncaught(exception, script="train.py", code="main()"):
    """A traceback that reaches the top of the program."""
    return ["Traceback (most recent call last):", f'  File "{script}", line 90, in <module>', f"    {code}", exception]


def caught(exception, code="load()"):
    """A traceback as `traceback.print_exc()` prints it inside a function."""
    return ["Traceback (most recent call last):", '  File "train.py", line 20, in set_up', f"    {code}", exception]


def steps(first, last, total=100):
    return [f"step {number}/{total} | loss 2.5" for number in range(first, last + 1)]
