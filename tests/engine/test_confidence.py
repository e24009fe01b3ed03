"""Each kind of doubt lowers confidence once, and a node's blame needs a second witness to be high."""

from dataclasses import replace

import pytest

from gpu_attribution.blueprint.diagnosis.from_files import analyse_files
from gpu_attribution.engine import Phase, doubtful, rule
from helpers.support import (
    OFF_THE_BUS,
    diagnose,
    drained,
    job,
    kernel,
    nccl,
    progress,
    raised,
    ruleset,
    timeouts,
    write,
)

XID = {"gpu-2/syslog": [kernel("12:00:00", "gpu-2", OFF_THE_BUS)]}
ECC = nccl("12:00:00", "gpu-2", "Cuda failure 'uncorrectable ECC error encountered'")


@pytest.mark.parametrize(
    ("kinds", "level"),
    [([], "high"), (["time"], "medium"), (["time", "time", "time"], "medium"), (["time", "place"], "low")],
)
def test_each_kind_counts_once(tmp_path, kinds, level):
    @rule(Phase.ORDER)
    def doubts(job):
        return [doubtful(e, f"doubt {n}", kind=kind) for e in job.candidates for n, kind in enumerate(kinds)]

    write(tmp_path, {"job.toml": job(), "slurm-77.out": [progress(), timeouts(range(16))], **XID})
    found = analyse_files([tmp_path], replace(ruleset(), rules=(*ruleset().rules, doubts))).diagnosis
    assert (found.confidence, len(found.confidence_reasons)) == (level, len(kinds))


@pytest.mark.parametrize(
    ("files", "level"),
    [
        ({"slurm-77.out": [progress(), ECC]}, "medium"),
        ({"slurm-77.out": [progress(), ECC, timeouts(range(8, 16))]}, "medium"),
        ({"slurm-77.out": [progress(), XID["gpu-2/syslog"], timeouts(range(16))]}, "medium"),
        ({"slurm-77.out": [progress()], **XID}, "medium"),
        ({"slurm-77.out": [progress(), timeouts(range(16))], **XID}, "high"),
        (
            {"slurm-77.out": [progress(), raised(5, "RuntimeError: CUDA error: unspecified launch failure")], **XID},
            "high",
        ),
    ],
)
def test_a_blame_is_high_only_with_a_second_witness(files, level):
    found = diagnose({"job.toml": job(), **files})
    assert (drained(found), found.confidence) == (["gpu-2"], level)
    assert ("only one kind of evidence points at the node" in found.confidence_reasons) == (level == "medium")
