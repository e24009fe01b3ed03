"""Each limit of docs/reference/limits.md is named when it is met, and the job's other files are still read."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile
import zlib

import pytest

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.evidence.files import limits
from gpu_attribution.engine import InputError
from gpu_attribution.engine.extract import scanner
from gpu_attribution.engine.extract.metrics import events as metric_events
from gpu_attribution.engine.model.inputs import Tuning
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.reading import MAX_LINE_BYTES
from helpers.support import BAD_ADDRESS, OFF_THE_BUS, diagnose, diagnose_paths, events_in, job, kernel, write

OOM = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB.\n"
MIB = 2**20
BILLION = "n[1-1000000000]"
PACKERS = [gzip.compress, zstd.compress, lzma.compress, bz2.compress]


def problems(diagnosis):
    return "; ".join(entry.error for entry in diagnosis.coverage if entry.error)


def beside_a_log(name, content):
    diagnosis = diagnose({"train.log": OOM, name: content})
    assert diagnosis.cause == "app.gpu_oom"
    return problems(diagnosis)


def header(name, size=0, kind=tarfile.REGTYPE, link="", **pax):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.linkname, member.pax_headers = size, kind, link, pax
    return member.tobuf(tarfile.PAX_FORMAT if pax else tarfile.GNU_FORMAT)


def tar(files):
    return b"".join(header(name, len(data)) + data + bytes(-len(data) % 512) for name, data in files.items())


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def xz_with_window(code):
    """The window's size is one byte of the block's header, which has a checksum."""
    data = bytearray(lzma.compress(OOM, preset=0))
    data[16] = code
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    return bytes(data)


@pytest.fixture
def little_to_spare(monkeypatch):
    monkeypatch.setattr(limits, "SPARE_BYTES", MIB)


@pytest.mark.parametrize(
    "line", [OOM[:-1] + b"x" * 3 * MAX_LINE_BYTES + b"\n", b"x" * 3 * MAX_LINE_BYTES + OOM], ids=len
)
def test_both_ends_of_an_endless_line_are_read(line):
    diagnosis = diagnose({"train.log": line})
    assert diagnosis.cause == "app.gpu_oom"
    assert "longer than the limit of 4 MiB" in problems(diagnosis)


def test_lines_after_an_endless_one_keep_their_numbers():
    (symptom,) = diagnose({"train.log": b"a\n" + b"x" * 3 * MAX_LINE_BYTES + b"\nb\n" + OOM}).symptoms
    assert symptom.evidence[0].line == 4


@pytest.mark.parametrize("filler", [b"x" * MIB, b"CUDA out of memory " * 20_000, b"\r 7%|#   |" * MIB], ids=len)
def test_an_error_glued_to_a_long_line_is_found(filler):
    diagnosis = diagnose({"train.log": filler + OOM})
    assert (diagnosis.cause, problems(diagnosis)) == ("app.gpu_oom", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "line", "said"),
    [
        ("MAX_ORIGINS", f"[rank{{}}]: {BAD_ADDRESS}\n{'x' * 5000}\n", "limit of 5 ranks, nodes and devices"),
        ("MAX_CROWDED_LINES", f"{BAD_ADDRESS * 300}\n", "limit of 5 lines with over 256 error phrases each"),
    ],
    ids=["ranks", "crowded lines"],
)
def test_a_log_that_costs_too_much_is_read_up_to_there(limit, line, said, monkeypatch):
    monkeypatch.setattr(scanner, limit, 5)
    few, many = (events_in("".join(map(line.format, range(count))), tuning=Tuning(8192)) for count in (5, 50))
    assert few[0].source.error is None
    assert said in many[0].source.error
    assert 5 < sum(event.count for event in many) < 50


def test_many_events_of_few_ranks_are_all_read(monkeypatch):
    monkeypatch.setattr(scanner, "MAX_ORIGINS", 2)
    lines = f"[rank0]: {BAD_ADDRESS}\n1: [rank0]: {BAD_ADDRESS}\n[rank0]: {OOM.decode()}"
    events = events_in(lines * 1000, tuning=Tuning(8192))
    assert [event.count for event in events] == [1000] * 3


@pytest.mark.parametrize("pack", PACKERS)
def test_a_bomb_is_cut_short_and_its_start_is_used(pack, little_to_spare):
    diagnosis = diagnose({"train.log": pack(OOM * 100) + pack(bytes(MIB)) * 32})
    assert diagnosis.cause == "app.gpu_oom"
    assert "unpacks past the limit of 250 times its size" in problems(diagnosis)


BOMBS = {
    "twice.gz": lambda: gzip.compress(gzip.compress(bytes(8 * MIB))),
    "nested.tar": lambda: tar({"a.tgz": gzip.compress(tar({"a.log": bytes(16 * MIB)}))}),
    "sparse.tar": lambda: header("a.log", **{"GNU.sparse.map": f"{2**50},0", "GNU.sparse.size": str(2**50)}),
    "deflated.zip": lambda: zipped({"a.log": bytes(8 * MIB)}),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_in_any_wrapping(name, little_to_spare):
    assert "unpacks past the limit" in beside_a_log(name, BOMBS[name]())


def test_a_line_of_json_uses_up_more_than_a_plain_one(little_to_spare):
    lines = b"\n" * 10_000
    assert beside_a_log("plain.gz", gzip.compress(b"up\n" + lines)) == ""
    assert "unpacks past the limit" in beside_a_log("journal.gz", gzip.compress(b'{"__CURSOR": "s"}\n' + lines * 2))


def test_a_spent_budget_leaves_ordinary_packed_files_readable(little_to_spare):
    diagnosis = diagnose({"a.gz": gzip.compress(bytes(8 * MIB)), "train.log.gz": gzip.compress(OOM)})
    assert diagnosis.cause == "app.gpu_oom"


def test_a_storm_that_packs_like_a_bomb_is_read_whole():
    diagnosis = diagnose({"train.log.zst": zstd.compress(OOM * 100_000)})
    assert (diagnosis.symptoms[0].count, problems(diagnosis)) == (100_000, "")


UNUSUAL = {
    "joined.xz": lambda: lzma.compress(b"a\n") + bytes(8) + lzma.compress(OOM),
    "signed.xz": lambda: lzma.compress(OOM) + b"a signature that was appended",
    "wide.xz": lambda: xz_with_window(32),
    "padded.gz": lambda: gzip.compress(OOM) + bytes(10240),
    "joined.tar": lambda: tar({"a": b"a\n"}) + bytes(10240) + tar({"b": OOM}) + bytes(10240),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_is_only_unusual_is_read(name):
    diagnosis = diagnose({name: UNUSUAL[name]()})
    assert (diagnosis.cause, problems(diagnosis)) == ("app.gpu_oom", "")


def wide_zstd():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return packer.compress(OOM) + packer.flush()


def repeatedly(wrap):
    return wrap(wrap(wrap(wrap(wrap(OOM)))))


DUMP = b'{"version": "2.10", "pg_config": {}, "entries": ['
REFUSED = {
    "wide.xz": (lambda: xz_with_window(40), "limit of 1,536 MiB of memory"),
    "wide.zst": (wide_zstd, "limit of 128 MiB of memory"),
    "bzip2.zip": (lambda: zipped({"a.log": bytes(8 * MIB)}, zipfile.ZIP_BZIP2), "bzip2 inside a zip is not read"),
    "lzma.zip": (lambda: zipped({"a.log": bytes(8 * MIB)}, zipfile.ZIP_LZMA), "LZMA inside a zip is not read"),
    "layers.gz": (lambda: repeatedly(gzip.compress), "limit of 4 times over"),
    "layers.tar": (lambda: repeatedly(lambda data: tar({"a": data})), "limit of 4 deep"),
    "padded.gz": (lambda: gzip.compress(b"a\n") + bytes(2 * MIB), "limit of 1 MiB of padding"),
    "padded.tar": (lambda: header("a") + bytes(17 * MIB), "limit of 16 MiB of padding"),
    "name.tar": (lambda: header("a" * MIB), "limit of 256 KiB"),
    "path.tar": (lambda: tar({"a/" * 600: OOM}), "limit of 1,024"),
    "negative.tar": (lambda: header("a", **{"GNU.sparse.size": "-512"}) + bytes(1024), "damaged"),
    "endless.tar": (lambda: header("a", 2**60) + b"\x7fELF" * 2000, "damaged"),
    "a/" * 101 + "out": (lambda: OOM, "limit of 100 deep"),
    "trace_0": (lambda: DUMP + b"0," * 6_000_001, "limit of 6,000,000 values"),
    "sacct.txt": (lambda: b"JobID|State\n" + b"1|F\n" * 1_000_001, "limit of 1,000,000 lines"),
    "topology.yaml": (lambda: b"- topology: &a a\n  block:\n    blocks:\n" + b"    - *a\n" * 101, "100 aliases"),
    "topology.conf": (lambda: f"BlockName=a Nodes={BILLION}\n", "more than 200,000 nodes"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSED, ids=lambda name: name[-20:])
def test_a_file_beyond_a_limit_is_named(name):
    make, said = REFUSED[name]
    assert said in beside_a_log(name, make())


def test_the_other_members_of_a_zip_are_read_beside_a_refused_one():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("a.log", b"started\n", zipfile.ZIP_LZMA)
        archive.writestr("b.log", OOM, zipfile.ZIP_DEFLATED)
    diagnosis = diagnose({"logs.zip": content.getvalue()})
    assert diagnosis.cause == "app.gpu_oom"
    assert "LZMA inside a zip is not read" in problems(diagnosis)


@pytest.mark.parametrize("name", ["logs.tar", "logs.zip"])
def test_an_archive_writes_nothing_wherever_its_paths_lead(name, tmp_path, monkeypatch):
    members = {"../../up.log": OOM, f"{tmp_path}/absolute.log": OOM}
    folder = write(tmp_path / "a" / "b", {name: tar(members) if name.endswith("tar") else zipped(members)})
    monkeypatch.chdir(folder)
    (symptom,) = diagnose_paths(folder / name).symptoms
    assert symptom.count == 2
    assert not any(".." in each.source or each.source.startswith("/") for each in symptom.evidence)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == [name]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE])
def test_a_link_in_an_archive_is_not_followed(kind, tmp_path):
    archive = tar({"out": b"started\n"}) + header("link", 0, kind, f"{tmp_path}/outside") + bytes(1024)
    diagnosis = diagnose_paths(write(tmp_path, {"outside": OOM, "logs.tar": archive}) / "logs.tar")
    assert diagnosis.cause == "unknown"
    assert "a link to" in problems(diagnosis)


@pytest.mark.parametrize("pack", [dict, lambda files: {"a.tar": tar(files)}, lambda files: {"a.zip": zipped(files)}])
def test_too_many_files(pack, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILES", 20)
    assert diagnose(pack({f"{index}.txt": OOM for index in range(18)})).symptoms[0].count == 18
    with pytest.raises(InputError, match="limit of 20 files"):
        diagnose(pack({f"{index}.txt": OOM for index in range(21)}))


def test_the_strings_in_a_core_file_blame_nobody():
    core = b"\x7fELF\x02\x01\x01\n" + kernel("12:00:00", "gpu-2", OFF_THE_BUS).encode()
    assert diagnose({"job.toml": job(), "core.4711": core, "out": BAD_ADDRESS}).cause == "app.cuda_error"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f'nodes = "{BILLION}"', "more than 200,000 nodes"),
        ('nodes = "a[1-1000]b[1-1000]c[1-1000]"', "more than 200,000 nodes"),
        (f'nodes = "{"n" * 300}[1-2]"', "limit of 255 characters"),
        (f'nodes = "n[1-{"9" * 5000}]"', "not a node name"),
        ("a." * 60 + "a = 1", "limit of 50 parts"),
        (f"exit_code = {'9' * 5000}", "not valid TOML"),
    ],
    ids=lambda text: text[:20],
)
def test_a_job_file_beyond_a_limit_is_refused(text, said):
    with pytest.raises(InputError, match=said):
        diagnose({"job.toml": text, "train.log": OOM})


@pytest.mark.parametrize(
    "record",
    [
        f"JobID|State|NodeList\n7|FAILED|{BILLION}\n",
        f"[2026-03-04T10:00:00.000] sched: Allocate JobId=7 NodeList={BILLION} #CPUs=8 Partition=a\n",
    ],
)
def test_a_record_of_a_billion_nodes_leaves_them_unknown(record):
    assert "more than 200,000 nodes" in beside_a_log("record", record)


def test_the_hostlists_of_a_file_share_a_limit(monkeypatch):
    monkeypatch.setattr(hostlist, "MAX_NAMES_PER_FILE", 50)
    blocks = "".join(f"BlockName=b{block} Nodes=b{block}n[1-18]\n" for block in range(3))
    assert "limit of 50 nodes" in beside_a_log("topology.conf", blocks)
    assert len(hostlist.expand("n[1-60]")) == 60


def xid_series(nodes):
    def one(node):
        values = [[1772625540 + 30 * step, "79" if node == 2 and step > 1 else "0"] for step in range(4)]
        return {"metric": {"__name__": "DCGM_FI_DEV_XID_ERRORS", "Hostname": f"gpu-{node}"}, "values": values}

    result = [one(node) for node in range(1, nodes + 1)]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def test_large_metrics_are_read_a_series_at_a_time(monkeypatch):
    files = {"job.toml": job(end="12:01:00"), "metrics.json": xid_series(4)}
    at_once = diagnose(files)
    monkeypatch.setattr(metric_events, "MAX_SERIES_BYTES", 300)
    assert at_once.cause == "gpu.off_bus"
    assert diagnose(files) == at_once


@pytest.mark.parametrize(
    ("module", "limit", "value", "said"),
    [
        (metric_events, "MAX_SERIES_BYTES", 100, "a series is damaged, or larger than the limit"),
        (metric_events, "MAX_SERIES", 3, "limit of 3 series"),
        (metric_events, "MAX_SAMPLES_HELD", 10, "limit of 10 samples"),
    ],
)
def test_metrics_beyond_a_limit(module, limit, value, said, monkeypatch):
    monkeypatch.setattr(module, limit, value)
    assert said in beside_a_log("metrics.json", xid_series(4))
