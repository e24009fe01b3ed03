"""Lines that no signature knows. All logs here are synthetic."""

import json
import random

import pytest

from gpu_attribution.engine.model.inputs import Tuning
from helpers.builders.speed_logs import stamp
from helpers.support import diagnose, job

ODD = "shard reader: waiting on a lock held by another reader"
TIMEOUT = (
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=88, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, "
    "Timeout(ms)=600000) ran for 600001 milliseconds before timing out."
)


def steps(label="", first=1, last=10):
    return [f"{label}step {step} loss 2.{step}" for step in range(first, last + 1)]


def everyone(text, ranks=8, label="[rank{}]: "):
    return [label.format(rank) + text for rank in range(ranks)]


def leads(files, **options):
    diagnosis = diagnose(files if isinstance(files, dict) else {"train.log": files}, **options)
    return [(lead.text, lead.reason) for lead in diagnosis.leads]


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        ("[rank{}]: ", "of 8 ranks, only rank 5 printed it"),
        ("{:3}: ", "of 8 tasks, only task 5 printed it"),
        ("gpu-{}: ", "of 8 nodes, only gpu-5 printed it"),
        ("[default{}]:", "of 8 processes, only default5 printed it"),
    ],
)
def test_a_line_that_one_writer_of_a_shared_log_printed(label, reason):
    log = [*steps(label.format(0)), label.format(5) + ODD, *everyone("closing the writer", label=label)]
    assert leads(log) == [((label.format(5) + ODD).strip(), reason)]


def test_numbers_addresses_and_paths_do_not_make_a_line_rare():
    last = [
        f"[rank{rank}]: closed /tmp/{name}/x at 0x7f{rank * 7777:x} after {rank}.5 s"
        for rank, name in enumerate("ghijklmn")
    ]
    assert leads([*steps(), *last, f"[rank2]: {ODD}"]) == [(f"[rank2]: {ODD}", "of 8 ranks, only rank 2 printed it")]


def test_a_line_in_one_file_of_many():
    files = {f"rank-{rank}.log": [*steps(), *[ODD] * (rank == 11), "closing the writer"] for rank in range(16)}
    (lead,) = diagnose(files).leads
    assert (lead.source, lead.line, lead.text) == ("rank-11.log", 11, ODD)
    assert lead.reason == "of 16 logs like this, only this one has it"
    assert diagnose(dict(reversed(files.items()))).to_json() == diagnose(files).to_json()


def test_stdout_and_stderr_are_not_compared():
    assert leads({"job.err": ["compiling kernels"], "job.out": [*steps(), ODD]}) == []


def test_what_the_first_rank_of_every_node_prints_is_no_lead():
    def log(node):
        own = [f"[rank{rank}]: closing the writer" for rank in range(8 * node, 8 * node + 8)]
        return [*own, f"[rank{8 * node}]: cleaning the local disk", *[f"[rank19]: {ODD}"] * (node == 2)]

    assert [text for text, _ in leads({f"gpu-{node}.log": log(node) for node in range(4)})] == [f"[rank19]: {ODD}"]


@pytest.mark.parametrize("text", [ODD, "cache: cannot renew lease 17"])
def test_a_line_from_while_the_job_was_healthy_is_no_lead(text):
    ending = [f"[rank5]: {text}", *everyone("closing the writer")]
    assert len(leads([*steps(), *ending])) == 1
    assert leads([f"[rank2]: {text}", *steps(), *ending]) == []
    files = {f"rank-{rank}.log": [*[text] * (rank == 2), *steps(), *[text] * (rank == 5)] for rank in range(8)}
    assert leads(files) == []


def test_one_more_step_does_not_show_that_the_job_was_healthy():
    assert len(leads([*steps(), "cache: cannot renew the lease", *steps(first=11, last=11)])) == 1


def test_the_steps_in_stdout_date_the_healthy_part_of_stderr():
    out = [f"{stamp(100 * step)} step {step} loss 2.1" for step in range(1, 20)]
    err = [f"{stamp(5)} plugin: cannot find a profile", f"{stamp(1950)} cache: cannot renew the lease"]
    assert [text for text, _ in leads({"job.out": out, "job.err": err})] == err[1:]


@pytest.mark.parametrize(
    "lines",
    [
        ["[rank0]: saving a checkpoint"],
        ["[rank5]: step 11 loss 2.0 | with a longer report"],
        ["[rank5]: Traceback (most recent call last):", '[rank5]:   File "a.py", line 3, in f', "[rank5]:     fail(x)"],
        [f"[rank5]: {TIMEOUT}"],
        ["Root Cause (first observed failure):", "  error_file: <N/A>", "train.py FAILED"],
        ["errors: 0", "UserWarning: cannot use the fast path"],
        [
            f"[rank{rank}]: sample: {word}"
            for rank, word in enumerate(["cow", "pig", "hen", "owl", "fox", "yak", "elk", "ram"])
        ],
    ],
    ids=["rank-0", "progress", "frames", "known", "launcher", "no-error", "all-differ"],
)
def test_what_is_no_lead(lines):
    assert leads([*steps(), *everyone("closing the writer"), *lines]) == []


def test_the_rank_that_logs_the_steps_has_lines_of_its_own():
    assert leads([*steps("[rank7]: "), *everyone("closing the writer"), "[rank7]: timers follow"]) == []


def test_a_single_process_has_the_errors_that_are_new_at_the_end():
    log = [*steps(), "flushing", "WARNING could not sync", "gridfs: volume rejected the write", "bye"]
    diagnosis = diagnose({"train.log": log})
    assert [lead.line for lead in diagnosis.leads] == [13, 12]
    (symptom,) = diagnosis.symptoms
    assert (symptom.name, [quote.line for quote in symptom.evidence]) == ("unrecognised-error", [12, 13])


def test_a_heading_leaves_the_error_to_the_next_line():
    assert leads([*steps(), "Last error:", "two readers hold one shard"])[0][0] == "two readers hold one shard"


def test_an_error_that_much_output_followed_comes_after_one_at_the_end():
    chatter = [f"loaded module {'x' * count}" for count in range(1, 40)]
    log = ["probe: cannot find a GPU list", *chatter, "WARNING gridfs: volume rejected the write"]
    assert [text for text, _ in leads(log)] == [log[-1], log[0]]


def test_a_success_has_none():
    assert leads({"job.toml": job("COMPLETED"), "slurm-77.out": [*steps(), "cache: cannot renew the lease"]}) == []


def test_a_success_that_only_the_script_claims_shows_the_error_before_it():
    diagnosis = diagnose({"train.log": ["gridfs: volume rejected the write", "Done"]})
    assert (diagnosis.cause, diagnosis.leads) == ("none", ())
    assert [(each.id, each.evidence[0].line) for each in diagnosis.findings] == [("job.unrecognised_error", 1)]


def test_a_sure_cause_keeps_only_the_rare_lines():
    error = "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB."
    log = [*steps(), f"[rank5]: {ODD}", *everyone("cache: cannot renew the lease"), error]
    diagnosis = diagnose({"train.log": log})
    assert (diagnosis.cause, diagnosis.confidence) == ("app.gpu_oom", "high")
    assert [lead.text for lead in diagnosis.leads] == [f"[rank5]: {ODD}"]


def test_secrets_are_masked():
    output = diagnose({"train.log": [*steps(), "upload failed with password=hunter2hunter2"]}).to_json()
    assert "hunter2" not in output
    assert json.loads(output)["leads"][0].keys() == {"source", "line", "time", "text", "reason"}


def test_the_first_words_of_a_long_storm_are_found_however_the_log_is_cut():
    rng = random.Random(0)
    healthy = [f"[rank{rng.randrange(512)}]: read shard {rng.getrandbits(40):x}" for _ in range(4000)]
    storm = everyone(TIMEOUT, ranks=512) * 14
    log = [*healthy, *steps(), f"[rank77]: {ODD}", *storm, "gridfs: volume rejected the write"]
    results = [diagnose({"train.log": log}, tuning=Tuning(chunk_bytes=size)) for size in (5000, 70_001, 2**22)]
    assert [(lead.line, lead.text) for lead in results[0].leads] == [(len(log), log[-1]), (4011, log[4010])]
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("seed", range(12))
def test_each_lead_is_the_line_that_it_names_at_any_chunk_size(seed):
    rng = random.Random(seed)
    log = []
    for _ in range(rng.randrange(2, 6)):
        log += ["filler " * rng.randrange(30)] * rng.choice([0, 3, 700, 1500])
        log += ["\r".join(steps(last=rng.choice([1, 5, 900])))] * rng.randrange(2)
        log += [f"cache: cannot open {''.join(rng.choices('ghijklmn', k=8))}"]
    small, large = (diagnose({"train.log": log}, tuning=Tuning(chunk_bytes=size)) for size in (3000, 2**22))
    assert small.leads
    assert small.leads == large.leads
    assert [log[lead.line - 1] for lead in small.leads] == [lead.text for lead in small.leads]
