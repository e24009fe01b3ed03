"""A job's files may be read by several processes, which changes nothing but the time."""

import gzip
import os
import time

import pytest

from gpu_attribution.blueprint.diagnosis import from_files
from gpu_attribution.blueprint.diagnosis.from_files import analyse_files, split_among_processes
from gpu_attribution.blueprint.evidence.files.survey import FileSurvey
from gpu_attribution.blueprint.evidence.files.walk import PlainFile
from gpu_attribution.engine import RuleError
from gpu_attribution.engine.extract import logs
from gpu_attribution.engine.extract.fork import run_in_fork
from helpers.builders.printouts import BRAKE, query
from helpers.builders.speed_logs import megatron
from helpers.command import attribution
from helpers.servers.prometheus import gpu, response, xid_gauge
from helpers.support import CASES, OFF_THE_BUS, diagnose_paths, job, kernel, ruleset, timeouts, write

MIB = 2**20
OF_SEVERAL_FILES = [case for case in CASES if sum(path.is_file() for path in (case / "input").rglob("*")) > 3]


@pytest.fixture
def read_here(monkeypatch):
    """The files that this process reads. Even a few are shared out."""
    monkeypatch.setattr(from_files, "MIN_COST_PER_PROCESS", 1)
    names, read = [], logs.Extractor.read

    def noting(self, observation):
        names.append(observation.source)
        return read(self, observation)

    monkeypatch.setattr(logs.Extractor, "read", noting)
    return names


@pytest.fixture
def folder(tmp_path):
    files = {f"rank-{rank:02}.log": [megatron([1] * (100 + rank)), timeouts([rank])] for rank in range(40)}
    files |= {
        "job.toml": job(),
        "gpu-3/syslog": [kernel("12:00:01", "gpu-3", OFF_THE_BUS)],
        "gpu-2/syslog.1.gz": gzip.compress(kernel("11:00:00", "gpu-2", "nothing\n").encode()),
        "gpu-1/nvidia-smi.txt": query(BRAKE),
        "metrics.json": response(xid_gauge(gpu("gpu-3"), {"09:30:15": 0, "12:00:15": 79})),
    }
    return write(tmp_path, files)


@pytest.mark.slow
@pytest.mark.parametrize("case", OF_SEVERAL_FILES, ids=lambda case: case.name)
def test_a_case_gives_the_same_bytes(case, read_here):
    shared = diagnose_paths(case / "input", processes=3).to_json()
    some = len(read_here)
    assert shared == diagnose_paths(case / "input").to_json()
    assert some < len(read_here) - some or some == 1


@pytest.mark.parametrize("processes", [2, 5])
def test_the_same_logs_keep_a_fine_series(folder, read_here, processes):
    shared = analyse_files([folder], ruleset(), processes=processes)
    assert {"metrics.json", "gpu-2/syslog.1.gz"} < set(read_here) and len(read_here) < 30
    alone = analyse_files([folder], ruleset())
    assert (shared.diagnosis, shared.diagnosis.responsible_nodes) == (alone.diagnosis, ("gpu-3",))
    assert [each.samples for each in shared.timeline.sources] == [each.samples for each in alone.timeline.sources]


def test_a_file_that_is_named_like_its_folder_hides_nothing(tmp_path, read_here, monkeypatch):
    files = {name: [kernel("11:00:00", "gpu-1", "nothing")] * size for name, size in (("messages", 9), ("syslog", 1))}
    write(tmp_path / "syslog", files)
    monkeypatch.chdir(tmp_path)
    shared = diagnose_paths("syslog", processes=2)
    assert read_here == ["messages"]
    assert shared == diagnose_paths("syslog")


@pytest.mark.parametrize("failure", ["killed", "no fork"])
def test_what_a_fork_does_not_read_is_read_here(folder, read_here, monkeypatch, failure):
    def refuse():
        raise BlockingIOError

    def die_in_a_fork(self, observation):
        if os.getpid() != parent:
            os.kill(os.getpid(), 9)
        return read(self, observation)

    parent, read = os.getpid(), logs.Extractor.read
    if failure == "killed":
        monkeypatch.setattr(logs.Extractor, "read", die_in_a_fork)
    else:
        monkeypatch.setattr(os, "fork", refuse)
    assert diagnose_paths(folder, processes=3) == diagnose_paths(folder)


def test_an_error_in_a_fork_is_raised_here(folder, read_here, monkeypatch):
    def fail(self, observation):
        if observation.source.startswith("rank") and observation.source not in own:
            raise RuleError("a pattern backtracks")
        return read(self, observation)

    diagnose_paths(folder, processes=2)
    own, read = set(read_here), logs.Extractor.read
    monkeypatch.setattr(logs.Extractor, "read", fail)
    with pytest.raises(RuleError, match="backtracks"):
        diagnose_paths(folder, processes=2)


def test_a_fork_that_is_not_waited_for_is_ended():
    reading, writing = os.pipe()
    with pytest.raises(KeyboardInterrupt), run_in_fork(lambda: time.sleep(3600)):
        os.close(writing)
        raise KeyboardInterrupt
    with os.fdopen(reading) as held_by_the_fork:
        assert held_by_the_fork.read() == ""


@pytest.mark.parametrize(
    ("sizes", "processes", "shared"),
    [
        ([4096] * 100, 8, []),
        ([4096] * 1000, 1, []),
        ([4096] * 1000, 2, [500]),
        ([1000 * MIB, *[4096] * 1000], 2, [1000]),
        ([1000 * MIB] * 4, 8, []),
        ([MIB] * 8000, 64, [1000] * 7),
    ],
)
def test_only_enough_small_files_are_shared_out(sizes, processes, shared):
    found = FileSurvey(plain={str(name): PlainFile(str(name), "", 1, size) for name, size in enumerate(sizes)})
    assert list(map(len, split_among_processes(found, found.plain, processes))) == shared


def test_the_command_prints_one_diagnosis_of_a_thousand_files(tmp_path):
    files = {f"syslog/gpu-{node}.log": [kernel("11:00:00", f"gpu-{node}", "nothing")] for node in range(1, 1001)}
    files |= {"syslog/gpu-9.log": [kernel("12:00:01", "gpu-9", OFF_THE_BUS)], "job.toml": job(nodes="gpu-[1-1000]")}
    expected = diagnose_paths(write(tmp_path, files))
    assert attribution("diagnose", tmp_path, "--json") == (0, expected.to_json() + "\n", "")
    assert expected.responsible_nodes == ("gpu-9",)
