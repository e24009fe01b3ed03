"""Real NCCL jobs of two nodes with two ranks each, saved, renumbered and cut in the ways that users' logs are."""

import re

import pytest

from helpers.support import ROOT, diagnose, findings, read, verdict

MISMATCH = "app.collective_mismatch"
# Each job's cause by its log alone, and the rank at fault. A rank that blocks in NCCL before it has enqueued its
# different call looks, without dumps, like any other that is stuck.
JOBS = {
    "expert-unused-on-one-rank": (MISMATCH, 2),
    "mismatch-under-debug-detail": (MISMATCH, 1),
    "one-rank-broadcasts": ("app.hang", 2),
    "one-rank-reduces-more": ("app.hang", 3),
    "one-rank-runs-out-of-data": ("unknown", 3),
    "rank-killed": ("unknown", 2),
    "rank-segfaults": ("app.crash", 1),
    "rank-stopped": ("app.hang", 3),
    "rank-zero-evaluates-too-long": ("app.hang", 0),
    "read-blocks-in-a-mesh": ("app.hang", 3),
    "read-blocks-in-a-mesh-log-only": ("app.hang", 1),
    "read-blocks-with-dumps": ("app.hang", 2),
    "read-blocks-without-dumps": ("app.hang", 1),
}
every_job = pytest.mark.parametrize("name", JOBS)


def files_of(name):
    return read(ROOT / "tests/cases/gpu" / name / "input")


def log_of(name):
    return files_of(name)["job.out"].decode().splitlines()


def without(lines, pattern):
    return [line for line in lines if not re.search(pattern, line)]


def renumbered(lines, mask):
    """Each rank becomes `rank ^ mask`, which keeps the ranks of a node together. Ranks within subgroups stay."""
    is_mesh = any("PG GUID 1 " in line for line in lines)
    before = r"\[rank|\| rank |from  rank |rank      : |GUID 0 Rank " + ("" if is_mesh else r"|\bRank ")
    return [re.sub(rf"({before})(\d)\b", lambda found: f"{found[1]}{int(found[2]) ^ mask}", line) for line in lines]


def by_writer(lines):
    """Each line with its rank, or with its launcher's node. A line without a label continues the line above it."""
    node_of_launcher = {}
    for number, line in enumerate(lines):
        if found := re.match(r"E\d{4} \S+ (\d+) .*failed \(exitcode", line):
            node_of_launcher[found[1]] = next(each[-7:] for each in lines[number:] if each.startswith("  host "))
    writer = "node-01"
    for line in lines:
        if found := re.search(r"\[rank(\d)\]|\| rank (\d) of", line):
            writer = int(found[1] or found[2])
        elif found := re.match(r"[WE]\d{4} \S+ (\d+) ", line):
            writer = node_of_launcher.get(found[1], "node-02")
        elif found := re.search(r" (node-0\d):\d+:\d+ ", line):
            writer = found[1]
        elif "| INFO |" in line:
            writer = 0
        yield writer, line


def node_of(writer):
    return f"node-0{writer // 2 + 1}" if isinstance(writer, int) else writer


def split(lines, name_of):
    files = {}
    for writer, line in by_writer(lines):
        files.setdefault(name_of(writer), []).append(line)
    return files


SAVED_AS = {
    "one file": lambda lines: {"job.out": lines},
    "a file for each node": lambda lines: split(lines, lambda writer: f"{node_of(writer)}.out"),
    "a file for each rank": lambda lines: split(lines, lambda writer: f"output-of-{writer}.log"),
    "srun's labels": lambda lines: {
        "job.out": [f"{int(node_of(by)[-1]) - 1}: {line}" for by, line in by_writer(lines)]
    },
    "without NCCL_DEBUG": lambda lines: {"job.out": without(lines, "NCCL (WARN|INFO)")},
    "without steps": lambda lines: {"job.out": without(lines, r"\| step ")},
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@every_job
def test_the_log_alone_names_the_rank_however_it_was_saved(name, saved_as):
    cause, rank = JOBS[name]
    diagnosis = diagnose(SAVED_AS[saved_as](log_of(name)))
    assert (verdict(diagnosis), diagnosis.origin.node) == ((cause, [], [rank], []), node_of(rank))
    assert not [finding for finding in findings(diagnosis) if "recover" in finding]


@pytest.mark.parametrize("mask", [1, 2, 3])
@every_job
def test_the_rank_is_named_whatever_its_number(name, mask):
    cause, rank = JOBS[name]
    assert verdict(diagnose({"job.out": renumbered(log_of(name), mask)})) == (cause, [], [rank ^ mask], [])


@every_job
def test_without_a_stated_world_size_only_a_rank_that_left_no_line_goes_unnamed(name):
    ranks = () if name in ("one-rank-runs-out-of-data", "rank-stopped") else (JOBS[name][1],)
    assert diagnose({"job.out": without(log_of(name), r"rank \d of 4")}).responsible_ranks == ranks


@pytest.mark.parametrize("rank", range(4))
@every_job
def test_a_rank_whose_output_is_missing_is_not_blamed_for_it(name, rank):
    lines = [line for writer, line in by_writer(log_of(name)) if writer != rank]
    assert diagnose({"job.out": lines}).responsible_ranks in ((JOBS[name][1],), ())


@pytest.mark.parametrize("node", ["node-01", "node-02"])
@every_job
def test_one_nodes_log_names_no_wrong_rank(name, node):
    lines = [line for writer, line in by_writer(log_of(name)) if node_of(writer) == node]
    assert diagnose({"job.out": lines}).responsible_ranks in ((JOBS[name][1],), ())


@pytest.mark.parametrize("name", [name for name, (cause, _) in JOBS.items() if cause == "app.hang"])
def test_a_log_that_ends_before_the_watchdogs_abort_names_the_rank(name):
    lines = log_of(name)
    end = next(number for number, line in enumerate(lines) if re.search(r"Some NCCL op|\| 8\d{4} ms", line))
    assert verdict(diagnose({"job.out": lines[:end]})) == ("app.hang", [], [JOBS[name][1]], [])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("one-rank-broadcasts", MISMATCH), ("one-rank-reduces-more", MISMATCH), ("read-blocks-in-a-mesh", "app.hang")],
)
def test_the_dumps_alone_name_the_rank(name, cause):
    dumps = {path: data for path, data in files_of(name).items() if path != "job.out"}
    assert verdict(diagnose(dumps)) == (cause, [], [JOBS[name][1]], [])


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("name", ["one-rank-broadcasts", "one-rank-reduces-more", "read-blocks-in-a-mesh"])
def test_the_log_makes_up_for_a_missing_dump(name, rank):
    files = {path: data for path, data in files_of(name).items() if path != f"traces/rank_{rank}"}
    assert diagnose(files).responsible_ranks == (JOBS[name][1],)


def test_a_node_whose_processes_all_died_is_the_origin_and_is_not_blamed():
    diagnosis = diagnose(files_of("node-loses-power"))
    assert (verdict(diagnosis), diagnosis.origin.node) == (("unknown", [], [2, 3], []), "node-02")


@pytest.mark.parametrize("dropped", [r"^$", r"rank \d of 4"])
def test_an_error_of_every_rank_singles_out_no_rank_and_no_node(dropped):
    diagnosis = diagnose({"job.out": without(log_of("two-ranks-on-one-gpu"), dropped)})
    assert (verdict(diagnosis), diagnosis.origin.node) == (("app.launch", [], [], []), None)
