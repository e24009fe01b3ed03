"""What must never change a verdict, tried on every case. The seeds are fixed."""

import gzip
import io
import json
import random
import re
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_attribution.engine import InputError
from gpu_attribution.engine.extract import logs
from gpu_attribution.engine.model.inputs import Tuning
from gpu_attribution.engine.text.chunks import Chunk
from gpu_attribution.rules.parsers.dumps.reader import is_dump
from helpers.support import CASES, diagnose, job, read, ruleset, verdict

pytestmark = pytest.mark.slow

every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)

ROUTINE_JOB_LINES = [
    "gpu-9:70:91 [0] NCCL INFO Channel 00/0 : 1[1] -> 9[1] [send] via NET/IB/1/GDRDMA",
    "/opt/env/amp.py:41: FutureWarning: this call is deprecated",
    "loader: shard 00ab34 ready, 0 errors, timeout 30 s",
    "wandb: Syncing run fearless-gpu-12",
]
ROUTINE_NODE_LINES = ["audit: type=1400 apparmor=STATUS", "perf: interrupt took too long (2501 > 2500)"]


def as_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files:
            member = tarfile.TarInfo(f"./{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return {"evidence.tar": buffer.getvalue()}


@every_case
def test_order_of_files_changes_no_byte(case):
    files = list(read(case / "input").items())
    shuffled = random.Random(case.name).sample(files, len(files))
    assert diagnose(as_tar(shuffled)).to_json() == diagnose(as_tar(files[::-1])).to_json()


@every_case
def test_chunk_boundaries_change_no_byte(case, monkeypatch):
    files = read(case / "input")
    whole = diagnose(files).to_json()
    size = random.Random(case.name).randrange(1, 700)
    assert diagnose(files, tuning=Tuning(chunk_bytes=size)).to_json() == whole
    # A case is smaller than the context around a chunk, so it is cut up by hand as well.
    monkeypatch.setattr(logs, "split_into_chunks", lambda blocks: _one_chunk_every(size, b"".join(blocks)))
    assert diagnose(files).to_json() == whole


def _one_chunk_every(size, log):
    start = 0
    while start < len(log):
        end = log.find(b"\n", start + size) + 1 or len(log)
        yield Chunk(log, start, end)
        start = end


@every_case
def test_counting_in_bulk_changes_no_verdict_and_no_count(case):
    files = read(case / "input")
    plain, bulk = diagnose(files), diagnose(files, tuning=Tuning(storm_hits=0))
    assert verdict(bulk) == verdict(plain)
    assert sum(symptom.count for symptom in bulk.symptoms) == sum(symptom.count for symptom in plain.symptoms)


@every_case
def test_renamed_nodes_only_rename_the_verdict(case):
    numbers = random.Random(case.name).sample(range(100, 999), 100)

    def rename(name):
        return re.sub(r"node-(\d\d)\b", lambda match: f"tray{numbers[int(match[1])]}", name)

    def spelled_out(data):
        def hosts(match):
            spans = [[int(bound) for bound in part.split("-")] for part in match[1].split(",")]
            return ",".join(f"node-{number:02}" for span in spans for number in range(span[0], span[-1] + 1))

        return re.sub(r"node-\[([\d,-]+)\]", hosts, data.decode("latin-1"))

    files = read(case / "input")
    cause, nodes, ranks, drains = verdict(diagnose(files))
    renamed = verdict(
        diagnose({rename(name): rename(spelled_out(data)).encode("latin-1") for name, data in files.items()})
    )
    assert renamed[0::2] == (cause, ranks)
    assert set(renamed[1]) == set(map(rename, nodes))
    assert set(renamed[3]) == {node and rename(node) for node in drains}


@every_case
def test_routine_lines_change_no_verdict(case):
    rng = random.Random(case.name)
    files = read(case / "input")
    if [each.name for each in diagnose(files).symptoms] == ["environment-not-loaded"]:
        pytest.skip("more output after a shell's error shows that the script went on")
    padded = {}
    for name, data in files.items():
        lines = []
        for line in data.split(b"\n"):
            lines.append(line)
            if name not in ("job.toml", "sacct.txt") and not is_dump(data[:4096]) and rng.random() < 0.3:
                lines.append(_routine_line_like(line, rng))
        padded[name] = b"\n".join(lines)
    assert verdict(diagnose(padded)) == verdict(diagnose(files))


def _routine_line_like(line, rng):
    if prefix := re.match(rb".{0,60}?kernel: |\[[ +\d.]+\] |\[\w{3} \w{3} .*?\] ", line):
        return prefix[0] + rng.choice(ROUTINE_NODE_LINES).encode()
    return rng.choice(ROUTINE_JOB_LINES).encode()


def fragments():
    examples = [line.encode() for signature in ruleset().signatures for line in signature.matches]
    prefixes = [
        b"0: ",
        b"[rank3]: ",
        b"[rank99999999999]:",
        b"Feb 30 25:61:00 gpu-1 kernel: ",
        b"2026-03-04T11:00:00+99:99 ",
        b"[9999-12-31 23:59:59] ",
        b"[ 12.000001] ",
        b"Mar  4 11:00:00 gpu-2 kernel: ",
        b"9" * 5000,
    ]
    breaks = [b"\n", b"\n", b"\r", b"\x1b[31m", b"\xff\xfe", b"\0", b"{", b"JobID|State\n"]
    return st.one_of(
        st.sampled_from(examples), st.sampled_from(prefixes), st.sampled_from(breaks), st.binary(max_size=12)
    )


@settings(max_examples=300)
@given(st.data())
def test_scrambled_logs_never_crash(data):
    logs = data.draw(st.lists(st.lists(fragments(), max_size=25).map(b"".join), min_size=1, max_size=3))
    files = dict(zip(["slurm-77.out", "gpu-1/syslog", "gpu-2/dmesg"], logs, strict=False))
    if data.draw(st.booleans()):
        files["job.toml"] = job(
            data.draw(st.sampled_from(["FAILED", "TIMEOUT", "COMPLETED", "NODE_FAIL", "RUNNING", "odd"]))
        )
    tuning = Tuning(storm_hits=data.draw(st.sampled_from([0, 1000])))
    assert json.loads(diagnose(files, tuning=tuning).to_json())["cause"] in ruleset().causes


@settings(max_examples=200)
@given(
    st.sampled_from(
        [
            b"",
            b"\x1f\x8b\x08",
            b"\x28\xb5\x2f\xfd",
            b"\xfd7zXZ\0",
            b"\0" * 257 + b"ustar",
            b"\xff\xfe",
            b'{"__CURSOR":',
            b"JobID|State\n",
        ]
    ),
    st.binary(max_size=2000),
    st.booleans(),
)
def test_arbitrary_bytes_never_crash(magic, noise, compressed):
    data = gzip.compress(magic + noise) if compressed else magic + noise
    try:
        assert diagnose({"anything": data, "empty.log": b""}).responsible_nodes == ()
    except InputError as error:
        assert "several jobs" in str(error)
