"""Lines that are read a column at a time give the same events that they give one by one."""

import random

import pytest

from gpu_attribution.engine.extract.bulk.storms import ColumnReader
from gpu_attribution.engine.model.inputs import Tuning
from helpers.support import DAY, events_in, ruleset, timeouts

RANKS = range(100, 140)
PREFIXES = {
    "undated": lambda rank: f"{rank // 8:3}: [rank{rank}]: ",
    "dated": lambda rank: f"[rank{rank}]: {DAY} 12:10:{rank % 20:02},{rank} ",
    "syslog": lambda rank: f"Mar  4 12:10:{rank % 20:02} gpu-{rank} kernel: [{rank % 9}0.{rank}] ",
    "dmesg": lambda rank: f"gpu-{rank}: [ 51{rank % 9}.{rank}000] ",
    "impossible dates": lambda rank: f"[rank{rank}]: {DAY} 12:10:{57 + rank % 6} ",
}
ABORTED = "[rank{0}]: torch.distributed.DistBackendError: NCCL communicator was aborted on rank {0}."


@pytest.fixture
def read_in_bulk(monkeypatch):
    """The events of each line that was read by columns."""
    lines, read = [], ColumnReader.read

    def recording_read(*arguments):
        found = read(*arguments) and list(read(*arguments))
        lines.extend(filter(None, found or ()))
        return found

    monkeypatch.setattr(ColumnReader, "read", recording_read)
    return lines


def assert_read_alike(log):
    def whole(**tuning):
        return [
            (e.name, e.first, e.last[:3], e.count, dict(e.fields), e.node, e.rank, e.task, e.pid, e.device)
            for e in events_in(log, tuning=Tuning(**tuning))
        ]

    assert whole(storm_hits=1) == whole(storm_hits=1, chunk_bytes=70_001) == whole(storm_hits=10**9)


@pytest.mark.slow
@pytest.mark.parametrize("prefix", PREFIXES)
def test_every_signatures_first_example(prefix, read_in_bulk):
    examples = [each.matches[0] for each in ruleset().signatures if each.role != "progress" and each.matches]
    examples = [text for text in examples if "\n" not in text and "CANCELLED" not in text]
    for start in range(0, len(examples), 25):
        texts = examples[start : start + 25]
        assert_read_alike("".join(f"{PREFIXES[prefix](rank)}{text}\n" for text in texts for rank in RANKS))
    assert len(read_in_bulk) > 100 * len(RANKS)


@pytest.mark.parametrize("seed", range(6))
def test_undated_lines_lie_between_the_same_neighbours(seed, read_in_bulk):
    choose, lines = random.Random(seed), []
    for rank in range(1000, 2500):
        time = f"12:10:{choose.randrange(25):02}"
        between = {
            "": 30,
            f"{timeouts([rank], time)[0]}\n": 30,
            f"{DAY} {time} routine\n": 10,
            "eta 00:15, and no date\n": 3,
            f"{DAY} {time} {'long ' * 500}\n": 1,
            "filler\n" * choose.choice([4000, 9360, 12_000]): 0.3,
        }
        lines += [*choose.choices(list(between), list(between.values()), k=seed % 3 + 1), f"{ABORTED.format(rank)}\n"]
    assert_read_alike("".join(lines))
    assert any(event.first.time is None and event.first.latest for (event, _), *_ in read_in_bulk)


def test_a_line_that_a_progress_bar_was_drawn_over_keeps_its_label():
    log = "".join(f"{rank // 8}: 10%|#\r{ABORTED.format(rank)}\n" for rank in RANKS)
    assert_read_alike(log)
    assert [event.task for event in events_in(log, tuning=Tuning(storm_hits=1))] == [rank // 8 for rank in RANKS]
