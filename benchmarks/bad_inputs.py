"""Makes the inputs of bad_input.py. Each maker fills a folder, and may return the command's own arguments."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Literal

import dumps

from gpu_attribution.blueprint.core.compression import zstd

Maker = Callable[[Path], list[str] | None]

MIB = 2**20
OOM = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB.\n"
TIMEOUT = (
    b"[rank%d]:[E304 12:10:00.123456789 ProcessGroupNCCL.cpp:632] [Rank %d] Watchdog caught collective operation "
    b"timeout: WorkNCCL(SeqNum=431, OpType=ALLREDUCE, NumelIn=64, NumelOut=64, Timeout(ms)=600000) ran for 600021 "
    b"milliseconds before timing out.\n"
)
STORM = b"".join(TIMEOUT % (rank, rank) for rank in range(64))
WORDS = b"NCCL WARN Xid Traceback RuntimeError: CUDA error: CANCELLED timeout "
BILLION = "n[1-1000000000]"
PACKERS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "xz": partial(lzma.compress, preset=1),
    "bzip2": bz2.compress,
}
DUMP_START = b'{"version": "2.10", "pg_config": {}, "entries": ['
SERIES_START = b'{"status":"success","data":{"resultType":"matrix","result":[{"metric":{"__name__":"up"},"values":['


def filled(unit: bytes, size: int) -> bytes:
    return unit * (size // len(unit))


def write(path: Path, parts: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(parts)


def gigabyte(unit: bytes, folder: Path) -> None:
    write(folder / "train.log", chain(repeat(filled(unit, 10**7), 100), [OOM]))


def piped(make: Maker, folder: Path) -> list[str]:
    make(folder)
    return ["diagnose", "-"]


def packed(packer: str, unit: bytes, gibibytes: int, start: bytes = b"") -> bytes:
    """Each of these formats lets packed blocks be joined."""
    pack = PACKERS[packer]
    return pack(start) * bool(start) + pack(filled(unit, 16 * MIB)) * 64 * gibibytes


def beside_a_log(name: str, content: Callable[[], bytes]) -> Maker:
    def make(folder: Path) -> None:
        (folder / "train.log").write_bytes(OOM)
        (folder / name).write_bytes(content())

    return make


def bomb(packer: str, unit: bytes, start: bytes = b"") -> Maker:
    return beside_a_log("bomb_0", lambda: packed(packer, unit, 100, start))


def within_the_size(name: str, start: bytes, unit: bytes, end: bytes, mebibytes: int) -> Maker:
    """Small enough to be parsed, and as costly as can be."""
    return beside_a_log(name, lambda: zstd.compress(start + filled(unit, mebibytes * MIB) + end))


def header(name: str, size: int = 0, kind: bytes = tarfile.REGTYPE, link: str = "") -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.type, member.linkname = size, kind, link
    return member.tobuf(tarfile.GNU_FORMAT)


def tar(files: Iterable[tuple[str, bytes]]) -> bytes:
    return b"".join(header(name, len(data)) + data + bytes(-len(data) % 512) for name, data in files) + bytes(1024)


def zipped(files: Iterable[tuple[str, bytes]], method: int = zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, data in files:
            archive.writestr(name, data)
    return content.getvalue()


def zip_of_zeros(method: Literal[8, 12], gibibytes: int) -> bytes:
    content = io.BytesIO()
    with (
        zipfile.ZipFile(content, "w", method, compresslevel=1) as archive,
        archive.open("a.log", "w", force_zip64=True) as member,
    ):
        member.writelines(repeat(bytes(16 * MIB), 64 * gibibytes))
    return content.getvalue()


def nested() -> bytes:
    content = packed("zstd", b"\0", 1)
    for _ in range(3):
        content = zstd.compress(tar((f"part{index}", content) for index in range(16)))
    return content


def sparse_tar() -> bytes:
    member = tarfile.TarInfo("a.log")
    member.pax_headers = {"GNU.sparse.map": f"{2**50},0", "GNU.sparse.size": str(2**50)}
    return member.tobuf(tarfile.PAX_FORMAT) + bytes(1024)


def wide_xz() -> bytes:
    wide = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 1024 * MIB}]
    return lzma.compress(OOM, filters=wide)


def wide_zstd() -> bytes:
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(OOM) + packer.flush()


def escaping_tar() -> bytes:
    links = header("link", 0, tarfile.SYMTYPE, "../outside") + header("hard", 0, tarfile.LNKTYPE, "/outside")
    return links + tar([("../../up.log", OOM), ("/absolute.log", OOM), ("link/through.log", OOM)])


def rank_logs() -> Iterable[tuple[str, bytes]]:
    return ((f"rank{rank}.log", OOM if rank == 13 else TIMEOUT % (rank, rank)) for rank in range(100_000))


def as_files(files: Callable[[], Iterable[tuple[str, bytes]]], folder: Path) -> None:
    for name, content in files():
        (folder / name).write_bytes(content)


def syslogs() -> Iterable[tuple[str, bytes]]:
    yield "job.toml", b'nodes = "node[00001-12500]"\nstate = "FAILED"'
    for node in range(1, 12_501):
        prefix = b"2026-03-04T12:00:00+00:00 node%05d " % node
        fault = prefix + b"kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"
        yield f"node{node:05}.syslog", (prefix + b"systemd[1]: Started a session.\n") * 100 + fault * (node == 77)


def rank_dumps() -> Iterable[tuple[str, bytes]]:
    """Without the list of the world's ranks, which would take 60 GB."""
    for node in range(12_500):
        waiting, stuck = (dumps.dump(1, node, count, 4) for count in (5, 4))
        for each in (waiting, stuck):
            del each["pg_config"]["0"]
            each["entries"] = [entry | {"frames": []} for entry in each["entries"]]
        contents = json.dumps(waiting).encode(), json.dumps(stuck).encode()
        yield from ((f"trace_{rank}", contents[rank == 13]) for rank in range(8 * node, 8 * node + 8))


def core_file(folder: Path) -> None:
    (folder / "train.log").write_bytes(OOM)
    write(folder / "core.4711", [b"\x7fELF\x02\x01\x01", os.urandom(MIB), OOM])
    os.truncate(folder / "core.4711", 50 * 2**30)


def endless_ranks(folder: Path) -> None:
    lines = (b"[rank%d]: RuntimeError: CUDA error: misaligned address\n" % rank for rank in range(10**7))
    write(folder / "train.log", lines)


def site_pattern(pattern: str, line: bytes, command: str, folder: Path) -> list[str]:
    (folder / "rules").mkdir()
    signature = f"[[signature]]\nid = 'slow'\nrole = 'context'\npattern = '{pattern}'\nmatches = ['lease a b c lost']"
    (folder / "rules" / "site.toml").write_text(signature)
    (folder / "train.log").write_bytes(line + b"\n" + OOM)
    return [*command.split(), "--rules", "rules"]


def text(name: str, content: str) -> Maker:
    return beside_a_log(name, content.encode)


BAD: dict[str, Maker] = {
    "line of letters": partial(gigabyte, b"x"),
    "line of trigger words": partial(gigabyte, WORDS),
    "line of trigger words, piped": partial(piped, partial(gigabyte, WORDS)),
    "line of carriage returns": partial(gigabyte, b"\r"),
    "line of redrawn errors": partial(gigabyte, OOM[:-1] + b"\r"),
    "line of unfinished escapes": partial(gigabyte, b"\x1b]0;title "),
    "lines of 1 MB of trigger words": partial(gigabyte, filled(WORDS, 10**6 - 1) + b"\n"),
    "lines of 10 kB of trigger words": partial(gigabyte, filled(WORDS, 10**4 - 1) + b"\n"),
    "lines of ten million ranks": endless_ranks,
    **{f"bomb of zeros, {packer}": bomb(packer, b"\0") for packer in PACKERS},
    "bomb of newlines": bomb("zstd", b"\n"),
    "bomb of error lines": bomb("zstd", STORM),
    "bomb of newlines in a journal": bomb("zstd", b"\n", b'{"__CURSOR": "s", "MESSAGE": "up"}\n'),
    "bomb of records in a journal": bomb("zstd", b'{"__CURSOR":"s","MESSAGE":"up"}\n'),
    "bomb in a bomb": beside_a_log("bomb", lambda: gzip.compress(packed("gzip", b"\0", 100))),
    "bomb of nested archives": beside_a_log("bomb", nested),
    "bomb in a zip": beside_a_log("bomb.zip", lambda: zipped([("a.log.zst", packed("zstd", b"\0", 100))])),
    "bomb in a zip, bzip2": beside_a_log("bomb.zip", partial(zip_of_zeros, 12, 5)),
    "bomb as a tar's file name": bomb("zstd", b"a", header("././@LongLink", 2**32, tarfile.GNUTYPE_LONGNAME)),
    "bomb as a tar's padding": bomb("zstd", b"\0", header("a.log")),
    "bomb of empty files": bomb("zstd", header("a.log")),
    "bomb as a sparse file": beside_a_log("bomb.tar", sparse_tar),
    "bomb as gzip's padding": beside_a_log("bomb", lambda: packed("zstd", b"\0", 100, gzip.compress(OOM))),
    "bomb as a dump": bomb("zstd", b"0,", DUMP_START),
    "bomb as metrics": bomb("zstd", b"[],", SERIES_START),
    "dense dump, JSON": within_the_size("trace_0", DUMP_START, b'"ab",', b"0]}", 63),
    "dense dump, pickle": within_the_size("trace_0", b"\x80\x02}X\x09\0\0\0pg_config", b"(t", b".", 63),
    "dense metrics": within_the_size("metrics.json", SERIES_START, b"[],", b"[]]}]}}", 255),
    "dense sacct": within_the_size("sacct.txt", b"JobID|State\n", b"1|F\n", b"", 63),
    "dense job.toml": within_the_size("job.toml", b"", b"a.", b"a = 1", 1),
    "dense topology": within_the_size("topology.yaml", b"- topology: a\n", b"- a\n", b"", 63),
    "window of 1 GiB, xz": beside_a_log("wide.xz", wide_xz),
    "window of 2 GiB, zstd": beside_a_log("wide.zst", wide_zstd),
    "archive with .. and links": beside_a_log("paths.tar", escaping_tar),
    "core file of 50 GiB": core_file,
    "hostlist in job.toml": text("job.toml", f'nodes = "{BILLION}"'),
    "hostlist of long names": text("job.toml", f'nodes = "{"n" * 100_000}[1-200000]"'),
    "hostlist in sacct": text("sacct.txt", f"JobID|State|NodeList\n7|FAILED|{BILLION}\n"),
    "hostlist in a log": text(
        "ctld.log", f"[2026-03-04T10:00:00.000] sched: Allocate JobId=7 NodeList={BILLION} #CPUs=8 Partition=a\n"
    ),
    "hostlist in a topology": text("topology.conf", f"BlockName=a Nodes={BILLION}\n"),
    "hostlist in 10,000 blocks": text(
        "topology.conf", "".join(f"BlockName=b{block} Nodes=b{block}n[1-100000]\n" for block in range(10_000))
    ),
    "hostlist in a flag": lambda _: ["diagnose", "--nodes", BILLION, "--start", "2026-03-04T10:00:00Z"],
    "pattern, exponential, checked": partial(site_pattern, r"lease (\w|\w\w)+$", b"", "rules check"),
    "pattern, polynomial, checked": partial(site_pattern, r"lease .* .* .*l.*[s-u]$", b"", "rules check"),
    "pattern, polynomial, scanning": partial(
        site_pattern, r"lease .* .* .*l.*[s-u]$", filled(b"lease ", 4000), "diagnose train.log"
    ),
}

# What the user must be told, by how the input's name starts. The first that fits counts.
TOLD = {
    "line of carriage": "app.gpu_oom",
    "line of redrawn": "app.gpu_oom",
    "line of": "limit of 4 MiB",
    "window of 1 GiB": "app.gpu_oom",
    "archive with": "a link to",
    "core file": "not text",
    "hostlist in 10,000": "limit of 1,000,000 nodes",
    "hostlist in": "more than 200,000 nodes",
    "": "the limit of",
}

# Each with the cause that it must be given.
LARGE: dict[str, tuple[Maker, str]] = {
    "100,000 logs in a folder": (partial(as_files, rank_logs), "app.gpu_oom"),
    "100,000 logs in a tgz": (
        partial(as_files, lambda: [("a.tgz", gzip.compress(tar(rank_logs())))]),
        "app.gpu_oom",
    ),
    "100,000 logs in a zip": (partial(as_files, lambda: [("a.zip", zipped(rank_logs()))]), "app.gpu_oom"),
    "100,000 dumps": (partial(as_files, rank_dumps), "app.hang"),
    "12,500 syslogs": (partial(as_files, syslogs), "gpu.off_bus"),
    "3 GiB storm, zstd": (partial(as_files, lambda: [("a.log.zst", packed("zstd", STORM, 3, OOM))]), "app.gpu_oom"),
}
