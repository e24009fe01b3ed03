"""Files as people have them."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import threading
from pathlib import Path

import pytest

from gpu_attribution.blueprint.core.compression import zstd
from helpers.support import (
    EXAMPLE,
    OFF_THE_BUS,
    diagnose,
    diagnose_paths,
    job,
    kernel,
    progress,
    raised,
    read,
    timeouts,
    verdict,
    write,
)

NVLINK = ("nvlink.signal_integrity", ["node-02"], [6], ["node-02"])
DEAD_GPU = ("gpu.off_bus", ["gpu-2"], [], ["gpu-2"])


def problems(diagnosis):
    return {entry.source: (entry.status, entry.error) for entry in diagnosis.coverage if entry.error}


@pytest.mark.parametrize(
    "resave",
    [
        gzip.compress,
        lzma.compress,
        bz2.compress,
        zstd.compress,
        lambda data: gzip.compress(data[:90]) + gzip.compress(data[90:]),
        lambda data: f"\ufeff{data.decode()}".encode("utf-16-le"),
        lambda data: f"\ufeff{data.decode()}".encode("utf-16-be"),
        lambda data: gzip.compress(data.decode().encode("utf-16")),
        lambda data: data.replace(b"\n", b" \xff\xc3\n"),
        lambda data: b"\x1b[1;32m" + data.replace(b"\n", b"\x1b[0m\n\x1b[31m").replace(b"Xid", b"\x1b[1mXid\x1b[22m"),
        lambda data: data.replace(b"\n", b"\r\r\n"),
        lambda data: b"\0" * 5000 + data,
        lambda data: data.rstrip(),
        lambda data: data.replace(b" node-02 ", b" NODE-02.cluster.example ").replace(
            b"node-02:", b"node-02.cluster.example:"
        ),
    ],
)
def test_how_a_log_was_saved_changes_nothing(resave):
    files = {name: data if name == "job.toml" else resave(data) for name, data in read(EXAMPLE).items()}
    diagnosis = diagnose(files)
    assert verdict(diagnosis) == NVLINK
    assert (diagnosis.symptoms[0].evidence[0].line, diagnosis.confidence) == (2, "high")


def test_nodes_are_spelled_as_the_scheduler_spells_them():
    files = {"job.toml": job(nodes="gpu-[1-4].dc.example"), "syslog": [kernel("12:00:00", "gpu-2", OFF_THE_BUS)]}
    assert diagnose(files).responsible_nodes == ("gpu-2.dc.example",)
    assert diagnose({"syslog": [kernel("12:00:00", "gpu-2.dc.example", OFF_THE_BUS)]}).responsible_nodes == ("gpu-2",)


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "bztar", "zip"])
def test_archives(tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "saved" / "evidence", kind, EXAMPLE.parent, EXAMPLE.name)
    assert verdict(diagnose_paths(archive)) == verdict(diagnose_paths(tmp_path / "saved")) == NVLINK


def test_an_archives_top_folder_is_not_a_node(tmp_path):
    write(tmp_path, {"llama7/dmesg.txt": f"[ 12.000001] {OFF_THE_BUS}\n"})
    assert verdict(diagnose_paths(shutil.make_archive(tmp_path / "x", "tar", tmp_path, "llama7"))) == (
        "gpu.off_bus",
        [],
        [],
        [None],
    )


def test_files_named_one_by_one_and_twice():
    assert (
        verdict(diagnose_paths(*(path for path in EXAMPLE.rglob("*") if path.is_file()), EXAMPLE / "node-02")) == NVLINK
    )


def test_a_named_pipe_is_read_when_it_is_named(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[kernel("12:00:00", "gpu-2", OFF_THE_BUS)], daemon=True).start()
    assert verdict(diagnose_paths(pipe)) == DEAD_GPU


def test_rotated_parts_are_one_log():
    caught, steps = raised(None, "ValueError: bad shard"), ["step 1 loss 2.5", "step 2 loss 2.4"]
    assert diagnose({"train.log.1": caught, "train.log": steps}).cause == "unknown"
    assert diagnose({"train.log.1": steps, "train.log": caught}).cause == "app.exception"
    rotated = gzip.compress(f"[ 12.000001] {OFF_THE_BUS}\n".encode())
    assert (
        verdict(diagnose({"job.toml": job(), "gpu-2/messages-20260304.gz": rotated, "gpu-2/messages": ""})) == DEAD_GPU
    )


def test_an_error_after_a_redrawn_progress_bar_keeps_its_task_and_line():
    bar = "".join(f"\r{step}%| | {step}/9999 [00:10<10:00, 1.00it/s]" for step in range(900))
    diagnosis = diagnose(
        {
            "job.toml": job(),
            "out": [
                "srun: error: gpu-3: task 2: Exited with exit code 1",
                f"2: {bar}RuntimeError: CUDA error: uncorrectable ECC error encountered",
            ],
        }
    )
    assert (diagnosis.responsible_nodes, diagnosis.symptoms[0].evidence[0].line) == (("gpu-3",), 2)


def test_an_error_at_the_end_of_a_very_long_line():
    diagnosis = diagnose({"out": "x" * 9_000_000 + " CUDA out of memory. Tried to allocate 2.00 GiB"})
    assert diagnosis.cause == "app.gpu_oom" and "Tried to allocate" in diagnosis.symptoms[0].evidence[0].text


JOURNAL = {
    "__REALTIME_TIMESTAMP": "1772625600000000",
    "_HOSTNAME": "gpu-2",
    "_TRANSPORT": "kernel",
    "MESSAGE": OFF_THE_BUS,
}


@pytest.mark.parametrize(
    "log",
    [
        f"Mar  4 12:00:00 gpu-2 kernel: [9000.000001] {OFF_THE_BUS}",
        f"2026-03-04T13:00:00.000000+01:00 gpu-2 kernel: {OFF_THE_BUS}",
        f"-- Journal begins at Mon 2026-03-02 10:00:00 UTC. --\nMar 04 12:00:00 gpu-2 kernel: {OFF_THE_BUS}",
        f"2026-03-04T12:00:00+0000 gpu-2 kernel: {OFF_THE_BUS}",
        f"Wed 2026-03-04 12:00:00 UTC gpu-2 kernel: {OFF_THE_BUS}",
        f"1772625600.000000 gpu-2 kernel: {OFF_THE_BUS}",
        f"<4>1 2026-03-04T12:00:00Z gpu-2 kernel - - - {OFF_THE_BUS}",
        f"gpu-2: [Wed Mar  4 12:00:00 2026] {OFF_THE_BUS}",
        f"gpu-2: kern  :warn  : 2026-03-04T12:00:00,000000+00:00 {OFF_THE_BUS}",
        json.dumps(JOURNAL),
        json.dumps(JOURNAL, indent=4),
        json.dumps(JOURNAL | {"MESSAGE": [*OFF_THE_BUS.encode(), 255]}) + "\n{cut short",
    ],
)
def test_kernel_logs_are_told_by_content(log):
    diagnosis = diagnose({"job.toml": job(), "out": [progress(), timeouts(range(16))], "saved": log})
    assert (verdict(diagnosis), diagnosis.confidence, f"{diagnosis.origin.time:%T}") == (DEAD_GPU, "high", "12:00:00")
    assert diagnosis.coverage[1].missing_nodes == ("gpu-1", "gpu-3", "gpu-4")


@pytest.mark.parametrize(
    ("collector", "log", "cause"),
    [
        (
            "fabric_manager",
            "[Mar 04 2026 12:00:00] [ERROR] [tid 8] detected NVSwitch fatal error 20034 on fid 0 on NVSwitch pci bus id 00000000:86:00.0 physical id 3 port 33",
            "nvlink.switch",
        ),
        (
            "imex",
            "[Mar 04 2026 12:00:00] [ERROR] [tid 8] Node disconnect event detected for node 3 with address 192.0.2.3",
            "nvlink.imex",
        ),
        ("slurmctld", "[2026-03-04T12:05:00.100] Killing JobId=77 on failed node gpu-2", "host.down"),
        ("slurmd", "[2026-03-04T10:00:01.100] error: [job 77] prolog failed status=1:0", "scheduler.health_check"),
        (
            "health_check",
            "ERROR:  nhc:  Health check failed:  check_fs_mount:  /scratch not mounted",
            "scheduler.health_check",
        ),
    ],
)
def test_daemon_logs_are_told_by_content(collector, log, cause):
    diagnosis = diagnose({"job.toml": job(), "gpu-2/saved": log})
    assert diagnosis.cause == cause and collector in [entry.collector for entry in diagnosis.coverage]


def test_docker_json_logs_are_unwrapped():
    lines = [json.dumps({"log": f"{line}\n", "time": "2026-03-04T12:00:00.5Z"}) for line in raised(3, "KeyError: 'x'")]
    diagnosis = diagnose({"container.json": lines})
    assert (verdict(diagnosis), diagnosis.symptoms[0].evidence[0].line) == (("app.exception", [], [3], []), 3)


def test_what_cannot_be_read_is_named_and_the_rest_is_diagnosed(tmp_path):
    padding = "".join(f"Mar  4 12:01:00 gpu-2 cron[{number}]: ran\n" for number in range(9000))
    packed = gzip.compress(f"Mar  4 12:00:00 gpu-2 kernel: {OFF_THE_BUS}\n{padding}".encode())
    write(
        tmp_path,
        {
            "job.toml": job(),
            "syslog.gz": packed[:-900],
            "junk.gz": b"\x1f\x8b junk",
            "core": b"\x7fELF" + bytes(99),
            "train.py": "# CUDA out of memory.",
        },
    )
    (tmp_path / "gone.log").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe")
    diagnosis = diagnose_paths(tmp_path)
    assert (verdict(diagnosis), diagnosis.confidence) == (DEAD_GPU, "medium")
    assert problems(diagnosis) == {
        "core": ("empty", "skipped: not text"),
        "gone.log": ("error", "No such file or directory"),
        "junk.gz": ("error", "the compressed data is cut short"),
        "pipe": ("error", "not a regular file"),
        "syslog.gz": ("partial", "the compressed data is cut short"),
        "train.py": ("empty", "skipped: source code or notes"),
    }


def test_an_archive_that_is_cut_short_gives_what_it_has(tmp_path):
    write(tmp_path / "job", {"a": [kernel("12:00:00", "gpu-2", OFF_THE_BUS)], "b": "routine\n" * 90_000})
    archive = shutil.make_archive(tmp_path / "cut", "tar", tmp_path / "job")
    os.truncate(archive, 200_000)
    diagnosis = diagnose_paths(archive)
    assert verdict(diagnosis) == DEAD_GPU and problems(diagnosis)["b"][0] == "partial"


@pytest.mark.parametrize(
    ("name", "node"),
    [
        ("tray7/dmesg.txt", "tray7"),
        ("alice/dmesg", None),
        ("dgx-h100/dmesg", None),
        ("dmesg-gpu12.txt", "gpu12"),
        ("tray7/var/log/kern.log", "tray7"),
        ("logs/dmesg.txt", None),
        ("job-4711/dmesg.txt", None),
        ("xid79.log", None),
        ("node-failure-3.log", None),
    ],
)
def test_a_path_names_the_node_only_where_it_plainly_does(name, node):
    assert diagnose({name: f"[ 12.000001] {OFF_THE_BUS}\n"}).origin.node == node


def test_a_log_that_begins_with_its_batch_script_is_read():
    assert (
        diagnose(
            {
                "slurm-1.out": "#!/bin/bash\nsrun train\nCUDA out of memory.\n",
                "submit": "#!/bin/bash\necho Disk quota exceeded",
            }
        ).cause
        == "app.gpu_oom"
    )


def test_joined_archives_are_read_and_their_links_are_named(tmp_path):
    write(tmp_path, {"a/out": "ok", "b/gpu-2/dmesg": f"[ 1.000001] {OFF_THE_BUS}"})
    (tmp_path / "a" / "syslog").symlink_to("/var/log/syslog")
    parts = [Path(shutil.make_archive(tmp_path / name, "gztar", tmp_path / name)).read_bytes() for name in "ab"]
    diagnosis = diagnose({"both.tgz": b"".join(parts)})
    assert verdict(diagnosis) == DEAD_GPU and "a link to /var/log/syslog" in problems(diagnosis)["both.tgz/syslog"][1]


def test_a_job_toml_that_cannot_be_read_is_named_like_any_other_file(tmp_path):
    (write(tmp_path, {"out": "CUDA out of memory."}) / "job.toml").symlink_to("gone")
    diagnosis = diagnose_paths(tmp_path)
    assert (diagnosis.cause, diagnosis.confidence) == ("app.gpu_oom", "medium")
    assert problems(diagnosis) == {"job.toml": ("error", "No such file or directory")}


def test_seconds_since_the_epoch_do_not_make_a_kernel_log():
    line = "[1772625600.478114] [gpu-2:812:0] rc_iface.c:968  UCX  ERROR failed to create qp: Cannot allocate memory"
    diagnosis = diagnose({"out": [line] * 3})
    assert (diagnosis.cause, diagnosis.symptoms[0].nodes) == ("network.config", ("gpu-2",))
    assert not any("nothing ties the program" in reason for reason in diagnosis.confidence_reasons)
