import shutil

import pytest
from sqlalchemy import delete

from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.diagnosis import replay
from gpu_attribution.blueprint.diagnosis.evaluation import score_case
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.stored_evidence import make_excerpts
from gpu_attribution.blueprint.features.corrections.evidence import export_case
from gpu_attribution.blueprint.features.corrections.rediagnosis import Rediagnosis
from gpu_attribution.blueprint.store import tables
from gpu_attribution.blueprint.store.diagnoses import Diagnoses
from gpu_attribution.rules.loading.catalog import load_ruleset
from helpers.builders.corrected_jobs import NO_SEAT, SEAT_RULE, current, lose_a_gpu, say
from helpers.sites import NO_MODULE, OUT_OF_MEMORY
from helpers.support import OFF_THE_BUS, read, ruleset, write

SEAT = NO_SEAT.format(0, 1, 3)


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    write(folder, {"site.toml": SEAT_RULE})
    return folder


def rediagnose(site, *more_rules, dry_run=True):
    return Rediagnosis(load_config(site.path), more_rules).run(None, dry_run=dry_run)


def forget_everything(slurm):
    shutil.rmtree(slurm.work)
    slurm.set(rows=[])


@pytest.mark.parametrize("in_place", [False, True], ids=["tried with --rules", "changed in place"])
@pytest.mark.parametrize("gone", [False, True], ids=["logs there", "logs and scheduler gone"])
def test_only_what_the_new_rule_explains_flips(site, slurm, rules, in_place, gone):
    lose_a_gpu(site, slurm, NodeList="gpu-[2-3]")
    elsewhere = {"NodeList": "gpu-[5-6]"}
    slurm.add("2", log=[SEAT], **elsewhere)
    slurm.add("3", log=[OUT_OF_MEMORY], **elsewhere)
    slurm.add("4", steps={"0": {"State": "OUT_OF_MEMORY", "ExitCode": "0:125"}}, **elsewhere)
    site.sweep()
    before = site.stored()
    assert current(site, "4").diagnosis.cause == "app.host_oom"
    if gone:
        forget_everything(slurm)
    assert (rediagnose(site).flips, rediagnose(site).unchanged) == ([], 4)
    found = rediagnose(site.configure(rules=[rules])) if in_place else rediagnose(site, rules)
    flips = [(each.job_id, each.old.cause, each.new.cause, each.evidence) for each in found.flips]
    assert flips == [("2", "app.exception", "app.environment", "kept" if gone else "collected")]
    assert (found.unchanged, found.not_judged, site.stored()) == (3, [], before)


def test_flips_are_stored_without_overriding_a_correction_and_can_flip_back(any_site, slurm, rules):
    for job in "123":
        slurm.add(job, log=[SEAT])
    any_site.sweep()
    say(any_site, current(any_site, "1"), cause="app.environment")
    say(any_site, current(any_site, "2"), cause="app.crash")
    forget_everything(slurm)
    flips = sorted(rediagnose(any_site, rules, dry_run=False).flips, key=lambda each: each.job_id)
    assert [each.operator for each in flips] == ["agrees", "contradicts", None]
    stored = [current(any_site, job) for job in "123"]
    assert [str(each.id) for each in stored] == [each.stored_as for each in flips]
    assert [each.diagnosis.cause for each in stored] == ["app.environment", "app.crash", "app.environment"]
    assert rediagnose(any_site, rules).flips == []
    assert [each.new.cause for each in rediagnose(any_site).flips] == ["app.exception"] * 3


@pytest.mark.parametrize("in_place", [False, True])
def test_a_log_that_was_overwritten_flips_nothing(site, slurm, rules, in_place):
    slurm.add("1", log=[NO_MODULE])
    site.sweep()
    slurm.write("slurm-1.out", [OUT_OF_MEMORY] * 3)
    site.configure(rules=[rules] * in_place)
    found = rediagnose(site, *[rules] * (not in_place))
    assert (found.flips, found.unchanged) == ([], 1)
    with site.database.writing() as connection:
        connection.execute(delete(tables.evidence))
    found = rediagnose(site, *[rules] * (not in_place), dry_run=False)
    assert (found.flips, [each.job_id for each in found.not_judged]) == ([], ["1"])
    assert current(site).diagnosis.cause == "app.environment"


@pytest.mark.parametrize("gone", [False, True])
def test_supplied_files_are_read_again_and_still_accuse_no_node(site, slurm, rules, gone):
    service = site.service()
    for job, line in {"1": NO_MODULE, "2": SEAT, "3": f"gpu-1 kernel: {OFF_THE_BUS}"}.items():
        slurm.add(job)
        supplied = EvidenceItem.of_text(Header(source="job.log", node="gpu-1"), f"{line}\n")
        service.diagnose_with_uploads(service.pipeline.find(Lookup(job_id=job)), [supplied], replace=False)
    if gone:
        forget_everything(slurm)
    found = rediagnose(site.configure(rules=[rules]))
    assert ([(each.job_id, each.new.cause) for each in found.flips], found.unchanged) == ([("2", "app.environment")], 2)


def test_an_excerpt_that_never_gave_the_verdict_is_not_judged(site, slurm, rules):
    log = EvidenceItem.of_text(Header(source="job.log", collector="job_files"), f"{NO_MODULE}\n")
    evidence = EvidenceSet(JobFile(id="1", scheduler="static", state="FAILED"), [log])
    # Only the evidence of a collector is kept.
    whole = EvidenceSet(evidence.job, [log._replace(header=Header(source="job.log"))])
    diagnosis = analyse_evidence(whole, ruleset()).diagnosis
    Diagnoses(site.database).save(
        diagnosis, ruleset().causes, evidence=replay.evidence_to_store(whole, diagnosis, ruleset())
    )
    found = rediagnose(site.configure(rules=[rules]))
    assert (found.flips, "not known to give" in found.not_judged[0].reason) == ([], True)


def test_evidence_without_a_manifest_is_judged_against_the_sites_rules(site, slurm, rules, monkeypatch):
    monkeypatch.setattr(
        replay,
        "evidence_to_store",
        lambda evidence, diagnosis, rules: make_excerpts(evidence, diagnosis, rules.platforms),
    )
    slurm.add("1", log=[SEAT])
    slurm.add("2", steps={"0": {"State": "OUT_OF_MEMORY", "ExitCode": "0:125"}}, log=["loading"])
    site.sweep()
    forget_everything(slurm)
    found = rediagnose(site, rules)
    assert ([each.job_id for each in found.flips], [each.job_id for each in found.not_judged]) == (["1"], ["2"])


@pytest.mark.parametrize("gone", [False, True])
def test_a_correction_is_a_case_that_the_right_rule_passes(site, slurm, rules, tmp_path, gone):
    secret = "hf_" + "Ab1" * 10
    slurm.add(
        "1",
        log=[f"token {secret}", SEAT],
        JobName=secret,
        SubmitLine=f"sbatch --export=T={secret} a.sh",
        NodeList="gpu-5",
    )
    say(site, site.answer("1").record, cause="app.environment", ticket="OPS-7", reason=f"renewed {secret}")
    confirmed = lose_a_gpu(site, slurm, "2")
    say(site, confirmed)
    if gone:
        forget_everything(slurm)
    service = site.service()
    for job in "12":
        source = export_case(current(site, job), service.pipeline, service.diagnoses, tmp_path / job)
    assert source == ("kept evidence" if gone else "its logs")
    assert not any(secret.encode() in content for content in read(tmp_path / "1").values())
    assert "operator: corrected by ana" in (tmp_path / "1" / "expected.toml").read_text()
    assert score_case(tmp_path / "1", "", ruleset()).faults == ("cause app.exception, expected app.environment",)
    assert [score_case(tmp_path / job, "", load_ruleset([rules])).faults for job in "12"] == [(), ()]
