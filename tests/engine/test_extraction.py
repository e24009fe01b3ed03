import io
import random
from datetime import UTC, datetime

import pytest

from gpu_attribution.engine.analysis import analyse
from gpu_attribution.engine.extract.matcher import SignatureMatcher
from gpu_attribution.engine.model.inputs import Observation, Scope, Tuning
from gpu_attribution.engine.text import patterns
from helpers.support import BAD_ADDRESS, diagnose, events_in, nccl, raised, ruleset, timeouts


@pytest.mark.parametrize(
    ("prefix", "origin"),
    [
        ("  12: ", (None, None, 12)),
        ("3: [rank14]: ", (None, 14, 3)),
        ("[rank1]: partial[rank2]: ", (None, 2, None)),
        ("[1,5]<stderr>:", (None, 5, None)),
        ("gpu-2: ", ("gpu-2", None, None)),
        ("gpu-2:70:91 [3] init.cc:1 NCCL WARN ", ("gpu-2", None, None)),
        ("[Rank 3] ", (None, None, None)),
        ("python3: ", (None, None, None)),
        ("run1.sh: ", (None, None, None)),
        ("2026-03-04T12:00:00.1Z stderr F [rank7]: ", (None, 7, None)),
        ("(Worker pid=81, ip=192.0.2.1) ", (None, None, None)),
    ],
)
def test_who_printed_a_line(prefix, origin):
    (event,) = events_in(prefix + BAD_ADDRESS)
    assert (event.node, event.rank, event.task) == origin


@pytest.mark.parametrize(
    ("prefix", "time"),
    [
        ("2026-03-04 12:00:01,250 ERROR ", "03-04 12:00:01.250"),
        ("2026-03-04T14:00:01+02:00 stderr F ", "03-04 12:00:01.000"),
        ("E0304 12:00:01.250000 41 a.py:1] ", "03-04 12:00:01.250"),
        ("[rank1]:[E304 12:00:01.987654321 a.cpp:1] ", "03-04 12:00:01.000"),
        ("ERROR 03-04 12:00:01 a.py:1] ", "03-04 12:00:01.000"),
        ("03/04/2026 12:00:01 - ERROR - ", "03-04 12:00:01.000"),
        ("2026-13-45 12:00:01 ", None),
        ("token expired at 2020-01-01 00:00:00: ", None),
    ],
)
def test_when_a_line_was_printed(prefix, time):
    read = events_in(prefix + BAD_ADDRESS)[0].first.time
    assert (read and f"{datetime.fromtimestamp(read, UTC):%m-%d %T.%f}"[:-3]) == time


def test_an_undated_line_lies_between_its_dated_neighbours():
    (event,) = events_in(f"2026-03-04 12:00:00 a\nb\n{BAD_ADDRESS}\nc\n2026-03-04 12:00:09 d\n")
    assert (event.first.time, event.first.latest - event.first.earliest) == (None, 9)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_byte_order_mark_is_reported_as_not_text(encoding):
    log = f"{BAD_ADDRESS}\n".encode(encoding)
    from_file = diagnose({"job.out": log, "other.out": "starting\n"})
    from_stream = analyse(Scope(), [Observation(source="job.out", stream=io.BytesIO(log))], ruleset()).diagnosis
    for diagnosis in (from_file, from_stream):
        (entry,) = [each for each in diagnosis.coverage if "job.out" in (each.source or "")]
        assert (diagnosis.cause, "not text" in entry.error) == ("unknown", True)


def test_tracebacks_are_reassembled_per_rank():
    loading = raised(1, "EOFError: Ran out of input")
    loading.insert(2, '[rank1]:   File "/env/torch/serialization.py", line 713, in load')
    other = ["[rank2]: x", *raised(2, "EOFError: Ran out of input")]
    events = events_in("\n".join(line for pair in zip(loading, other, strict=True) for line in pair))
    assert [(event.rank, event.cause) for event in events] == [(1, "app.checkpoint"), (2, "app.exception")]


@pytest.mark.slow
@pytest.mark.parametrize("line_end", ["\n", "\n 5%|\r 6%|\r"])
def test_a_storm_folds_to_the_same_events_however_it_is_cut(line_end):
    rng = random.Random(1)
    lines = []
    for number in range(9000):
        time, rank = f"12:{number // 3000 * 5 + 10}:{number % 3000 // 150:02}", rng.randrange(40)
        status = f"NET/IB: Got completion from peer gpu-{rank % 3}<1> with status={rng.choice([10, 12])} opcode=0"
        lines += rng.choice(
            [timeouts([rank], time), [nccl(time, f"gpu-{rank}", status)], raised(rank, f"KeyError: {number}")]
        )
    log = line_end.join(lines)

    def folded(tuning):
        events = events_in(log, tuning=tuning)
        return sorted((e.first.line, e.name, e.count, e.last.line, [at.line for at in e.resumed]) for e in events)

    one_by_one = folded(Tuning(storm_hits=10**9))
    assert sum(count for _, _, count, _, _ in one_by_one) == 9000
    assert (
        folded(Tuning())
        == folded(Tuning(chunk_bytes=70_001, storm_hits=1))
        == folded(Tuning(chunk_bytes=300_000, storm_hits=1))
        == one_by_one
    )


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"abc\d+defgh", ("defgh",)),
        (r"link (?:up|down)", (r"link\x20down", r"link\x20up")),
        (r"(?i)fatal|\d+ errors?", (r"(?i)\x20error", "(?i)fatal")),
        (r"status=12", (r"status\x3d\d\d",)),
        (r"(?:fatal)?.*x", ()),
    ],
)
def test_triggers_are_the_text_that_every_match_holds(pattern, expected):
    assert patterns.find_triggers(pattern) == expected


@pytest.mark.parametrize(("pattern", "tests"), [(r"a\d+[0-9a-f]", False), (r"(?:b|(?<!4))x", True), (r"x[1-9]", True)])
def test_patterns_that_tell_digits_apart_are_known(pattern, tests):
    assert patterns.tests_digits(pattern) == tests


@pytest.mark.slow
def test_prefix_readers_treat_all_digits_alike():
    readers = (*ruleset().time_readers, *ruleset().prefix_parts)
    assert [reader.name for reader in readers if patterns.tests_digits(reader.pattern)] == []


@pytest.mark.parametrize(
    "line",
    [
        "gpu-1:70:91 [0] NCCL INFO Channel 00/0 : 1[1] -> 9[1] [send] via NET/IB/1/GDRDMA",
        " [2026-03-04 10:05:00] iteration 150/1000 | lm loss: 2.9E+00 | number of skipped iterations: 0 | number of nan iterations: 0 |",
        "{'loss': 1.31, 'grad_norm': 0.7, 'learning_rate': 2e-05, 'epoch': 0.12}",
        "[rank3]: 2026-03-04 10:05:00,000 INFO step 5 loss 2.1 tokens/s 1771 GPU memory 61 GiB",
        "Mar  4 10:00:20 gpu-1 systemd[1]: Finished system activity accounting tool.",
    ],
)
def test_routine_lines_never_reach_python(line):
    assert SignatureMatcher(ruleset()).triggered(line.encode()) == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_storm_among_progress_pauses_and_redraws_is_counted_exactly(seed):
    choose, lines, second, step = random.Random(seed), [], 0, 0
    for _ in range(12_000):
        second += choose.choices([0, 1, 100], [2000, 20, 1])[0]
        rank, stamp = choose.randrange(40), f"{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}"
        step += choose.random() < 0.001
        kinds = {
            f"[rank{rank}]:[E304 {stamp}.1 ProcessGroupNCCL.cpp:632] Watchdog caught collective operation timeout\n": 40,
            f"[rank{rank}]: NET/IB: Got completion from peer gpu-{rank % 3}<1> with status={choose.choice([10, 12])} opcode=0\n": 20,
            f"frame #0: ({choose.getrandbits(24):06x}) Connection closed by peer\n": 5,
            f"frame #1: ({choose.getrandbits(24):06x}) and nothing else at all   \n": 20,
            f"{rank}%|###\r": 5,
            f"[2026-03-04 {stamp}] iteration {step} | lm loss: 2.5\n": 0.05,
        }
        lines += choose.choices(list(kinds), list(kinds.values()))

    def folded(**tuning):
        events = events_in("".join(lines), tuning=Tuning(**tuning))
        return sorted((e.first.line, e.name, e.rank or 0, e.count, e.last.line, e.last.raw) for e in events)

    one_by_one = folded(storm_hits=10**9)
    assert sum(count for _, name, _, count, _, _ in one_by_one if name == "collective-timeout") == "".join(lines).count(
        "Watchdog"
    )
    assert one_by_one == folded() == folded(chunk_bytes=90_001, storm_hits=1) == folded(chunk_bytes=300_000)


def test_a_storm_of_exceptions_that_are_raised_again_keeps_its_cause():
    chain = [
        "Traceback (most recent call last):",
        '  File "data.py", line 9, in read',
        "TypeError: string indices must be integers",
        "",
        "The above exception was the direct cause of the following exception:",
        "",
    ]
    log = [f"[rank{rank}]: {line}" for rank in range(600) for line in (*chain, *chain[:3])]
    diagnosis = diagnose({"out": log})
    assert (diagnosis.cause, [symptom.count for symptom in diagnosis.symptoms]) == ("app.exception", [600, 600])
