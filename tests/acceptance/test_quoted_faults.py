"""Seeded property: the text of a firm fault, quoted by anything that is not its emitter, changes no verdict."""

import random
import re
from functools import cache

import pytest

from helpers.support import DAY, OFF_THE_BUS, diagnose, job, kernel, progress, raised, ruleset, timeouts, verdict

pytestmark = pytest.mark.slow

PREFIXES = [
    "",
    " 3: ",
    "gpu-2: ",
    "[rank5]: ",
    "[default0]:",
    "[1,3]<stdout>:",
    "(Trainer pid=41, ip=192.0.2.7) ",
    "[pod/train-0/main] ",
    f"{DAY}T12:00:00.123456789Z stdout F ",
    f"[{DAY} 12:00:00] ",
    f"{DAY} 12:00:00,120 - trainer - WARNING - ",
    f"{DAY} 12:00:00.120 | INFO     | train:main:9 - ",
    "Mar  4 12:00:00 ",
    "Wed Mar  4 12:00:00 UTC 2026 ",
    "[Wed Mar  4 12:00:00 2026] ",
    "[ 7200.000123] ",
    "I0304 12:00:00.120000 41 monitor.go:160] ",
    "WARNING:root:",
    "[NeMo W 2026-03-04 12:00:00 exp_manager:77] ",
]
PROGRAMS = ["", "", "wandb: ", "watcher: ", "mlflow: ", "[health] "]
SENTENCES = [
    "Run notes: retry after {}",
    "will abort on {}",
    "we have never seen {} here",
    "this run replaces the one that had {}",
    "watching the logs for: {}",
    "yesterday it was {}, so the limit is raised",
    "RETRY_ON={}",
    "SLURM_JOB_COMMENT=rerun after {}",
    "+ python train.py --note '{}'",
    "+ echo {}",
    "# Requeue on {}",
    'grep -c "{}" old.log',
    "known problems: ['{}']",
    '{{"role": "user", "content": "why do I get {}?"}}',
    "tests/test_errors.py::test_parse[{}] PASSED",
]
# These may give a cause where the job reports none. They still never blame a node, or outweigh a report.
ERROR_SENTENCES = ["the previous run failed with {}", "ERROR job 4700 died of {}", "last failure seen: {}"]
SENDERS = ["sudo", "alice", "root[812]", "node-problem-detector[812]", "CRON[812]", "sshd[812]", "ansible-command"]
SYSTEM_PREFIXES = [
    "Mar  4 12:00:00 gpu-2 {}: ",
    f"{DAY}T12:00:00.000000+00:00 gpu-2 {{}}: ",
    f"<13>1 {DAY}T12:00:00Z gpu-2 {{}} - - - ",
]
ROUTINE = kernel("10:00:05", "gpu-2", "nvidia-uvm: Loaded the UVM driver")
JOBS = {
    "exception": (job(), raised(5, "KeyError: 'labels'"), []),
    "hang": (job(), timeouts(range(16)), []),
    "success": (job("COMPLETED"), [], []),
    "another node's fault": (job(), timeouts(range(16)), [kernel("12:00:00", "gpu-3", OFF_THE_BUS)]),
}
LINES_A_JOB = 12


@cache
def firm_faults():
    """Each example's line and its matched words alone, with whether the fault is a node's."""
    found = []
    for signature in ruleset().signatures:
        if (signature.cause not in (None, "none") and signature.weight == "firm") or signature.id in ("xid", "sxid"):
            of_a_node = signature.log == "node" or ruleset().causes[signature.cause].blames_node
            for line in (line for example in signature.matches for line in example.splitlines()):
                if match := re.search(signature.pattern, line):
                    found += [(line.strip(), of_a_node), (match[0].strip(), of_a_node)]
    return found


def diagnosed(name, job_lines=(), system_lines=()):
    described, ending, faults = JOBS[name]
    found = diagnose(
        {
            "job.toml": described,
            "slurm-77.out": [progress(), list(job_lines), ending],
            "gpu-2/syslog": [ROUTINE, ROUTINE, *system_lines],
            "gpu-3/syslog": [ROUTINE.replace("gpu-2", "gpu-3"), *faults],
        }
    )
    return (*verdict(found), found.terminal_state)


def assert_unchanged(name, lines, where):
    clean = diagnosed(name)
    for start in range(0, len(lines), LINES_A_JOB):
        batch = lines[start : start + LINES_A_JOB]
        if diagnosed(name, **{where: batch}) != clean:
            assert not ([line for line in batch if diagnosed(name, **{where: [line]}) != clean] or batch)


def test_the_jobs_have_their_verdicts_and_the_faults_are_many():
    assert [diagnosed(name)[0] for name in JOBS] == ["app.exception", "unknown", "none", "gpu.off_bus"]
    assert len(firm_faults()) > 500


@pytest.mark.parametrize("name", JOBS)
def test_in_a_jobs_log(name):
    rng = random.Random(name)
    lines = []
    for text, of_a_node in firm_faults():
        sentence = rng.choice(SENTENCES + ERROR_SENTENCES * (of_a_node or name == "exception"))
        lines.append(rng.choice(PREFIXES) + rng.choice(PROGRAMS) + sentence.format(text))
    assert_unchanged(name, lines, "job_lines")


@pytest.mark.parametrize("name", JOBS)
def test_in_a_system_log(name):
    rng = random.Random(name)
    lines = [
        rng.choice(SYSTEM_PREFIXES).format(rng.choice(SENDERS))
        + rng.choice(["{}", "kernel: {}", "[ 7200.000123] {}", rng.choice(SENTENCES + ERROR_SENTENCES)]).format(text)
        for text, _ in firm_faults()
    ]
    assert_unchanged(name, lines, "system_lines")
