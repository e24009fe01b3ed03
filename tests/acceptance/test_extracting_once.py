"""The engine may run several times for one job. It reads each source once, and gives what a single run would."""

from collections import Counter
from dataclasses import replace

import pytest

from gpu_attribution.blueprint.diagnosis.bundle import write_bundle
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.evidence import supplies
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.spool import InMemory
from gpu_attribution.engine.analysis import ExtractionCache
from gpu_attribution.engine.extract.logs import Extractor
from helpers.builders.history_jobs import Fleet
from helpers.builders.speed_logs import megatron
from helpers.servers.prometheus import gpu, response, xid_gauge
from helpers.support import CASES, OFF_THE_BUS, diagnose_paths, kernel, ruleset

JOB = JobFile.parse({"state": "FAILED", "start": "2026-03-04T10:00Z", "end": "2026-03-04T12:01Z", "nodes": "gpu-[1-4]"})


@pytest.fixture
def reads(monkeypatch):
    counts, read = Counter(), Extractor.read

    def counting(self, observation):
        counts[observation.source] += 1
        return read(self, observation)

    monkeypatch.setattr(Extractor, "read", counting)
    return counts


def item(source, text, **header):
    return EvidenceItem.of_text(Header(source=source, **header), text)


def assert_cache_changes_nothing(*runs):
    cache = ExtractionCache(ruleset())
    for evidence in runs:
        cached, fresh = analyse_evidence(evidence, ruleset(), cache), analyse_evidence(evidence, ruleset())
        assert cached.diagnosis.to_json() == fresh.diagnosis.to_json()
        assert [each.samples for each in cached.timeline.sources] == [each.samples for each in fresh.timeline.sources]


def test_a_job_with_history_and_a_supplied_file_reads_each_source_once(site, reads, tmp_path):
    fleet = Fleet(site)
    fleet.memory_fault(48, "ann")
    fleet.bad_address(24, "bo")
    supply = supplies.from_upload([item("notes.log", "starting\n")], supplies.Supply(), running=False)
    reads.clear()
    outcome = fleet.service.pipeline.diagnose(fleet.attempt, supply=supply)
    assert reads == dict.fromkeys(["job.log", "gpu-1/syslog", "history.json", "supplied:notes.log"], 1)

    outcome = fleet.service.pipeline.diagnose(fleet.attempt)
    write_bundle(outcome, tmp_path / "bundle")
    assert diagnose_paths(tmp_path / "bundle" / "input").to_json() == outcome.diagnosis.to_json()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[::5], ids=lambda case: case.name)
def test_a_case_gives_the_same_as_its_files_come_and_go(case):
    paths = sorted(path for path in (case / "input").rglob("*") if path.is_file())
    items = [
        EvidenceItem(Header(source=str(path.relative_to(case / "input"))), InMemory(path.read_bytes()))
        for path in paths
    ]
    last_log = [each for each in items if each.header.source.endswith((".log", ".out", "syslog"))][-1:]
    fewer = [each for each in items if each not in last_log]
    assert_cache_changes_nothing(*(EvidenceSet(JobFile(), each) for each in (fewer, items, items, fewer)))


def test_a_log_that_turns_out_to_be_shared_is_not_read_again(reads):
    log = item("train.log", "[rank0]: KeyError: 'a'\n", collector="job_files")
    shared = log._replace(header=log.header.model_copy(update={"shared": True}))
    cache = ExtractionCache(ruleset())
    before, after = (analyse_evidence(EvidenceSet(JOB, [each]), ruleset(), cache) for each in (log, shared))
    assert reads == {"train.log": 1}
    assert [each.timeline.sources[0].shared for each in (before, after)] == [False, True]


def test_the_budget_of_progress_samples_follows_the_logs_that_are_there():
    logs = [item(f"rank-{rank:02}.log", "\n".join(megatron([1] * 100))) for rank in range(20)]
    assert_cache_changes_nothing(*(EvidenceSet(JOB, each) for each in (logs[2:], logs, logs[4:])))


def test_series_that_are_added_or_removed_are_merged_with_the_rest():
    early, late = (
        item(f"{name}.json", response(xid_gauge(gpu("gpu-3"), samples)), kind="series")
        for name, samples in (("early", {"11:59:00": 0, "11:59:30": 0}), ("late", {"12:00:00": 79, "12:00:30": 79}))
    )
    assert_cache_changes_nothing(*(EvidenceSet(JOB, each) for each in ([early], [early, late], [early])))


def test_another_window_is_extracted_anew():
    logs = [item("gpu-3/syslog", kernel("12:00:01", "gpu-3", OFF_THE_BUS) + "\n")]
    assert_cache_changes_nothing(EvidenceSet(JOB, logs), EvidenceSet(replace(JOB, timezone="Asia/Tokyo"), logs))
