"""Synthetic training and NCCL logs, in the line shapes that the frameworks print."""

import io
from datetime import UTC, datetime, timedelta

from gpu_attribution.engine.analysis import analyse
from gpu_attribution.engine.model.inputs import Observation, Scope
from helpers.support import ruleset

START = datetime(2026, 3, 4, 10, 0, tzinfo=UTC)


def stamp(seconds):
    return f"{START + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S}"


def megatron(durations, first=1, at=0, batch=lambda step: 512):
    lines = []
    for step, seconds in enumerate(durations, first):
        at += seconds
        lines.append(
            f" [{stamp(at)}] iteration {step:8d}/  100000 | consumed samples: {step * 512:12d} | "
            f"elapsed time per iteration (ms): {seconds * 1000:.1f} | global batch size: {batch(step):5d} | lm loss: 2.9E+00 |"
        )
    return lines


def timeline(logs, tuning=None):
    streams = [Observation(source=name, stream=io.BytesIO("\n".join(lines).encode())) for name, lines in logs.items()]
    return analyse(Scope(), streams, ruleset(), tuning=tuning).timeline


def info(node, text, gpu=0):
    return f"{node}:{70 + gpu}:{90 + gpu} [{gpu}] NCCL INFO {text}"


def nccl_start(nodes=("gpu-1", "gpu-2"), network="IB", between="NET/IB/0/GDRDMA", within="P2P/CUMEM", mnnvl=0, more=()):
    """What each node's first rank logs as NCCL starts."""
    lines = []
    for index, node in enumerate(nodes):
        rank, peer = 8 * index, 8 * ((index + 1) % len(nodes))
        devices = " ".join(f"[{port}]mlx5_{port}:1/IB" for port in range(8))
        texts = [
            "cudaDriverVersion 12080",
            *([f"NET/IB : Using {devices} [RO]; OOB eth0:10.0.0.{index + 1}<0>"] if network == "IB" else []),
            f"Using network {network}",
            *more,
            f"comm 0x5a10 rank {rank} nRanks {8 * len(nodes)} nNodes {len(nodes)} localRanks 8 localRank 0 MNNVL {mnnvl}",
            f"Channel 00/0 : {rank}[0] -> {rank + 1}[1] via {within}",
        ]
        if len(nodes) > 1 and between:
            texts += [f"Channel 00/0 : {peer}[0] -> {rank}[0] [receive] via {between}"]
            texts += [f"Channel 00/0 : {rank}[0] -> {peer}[0] [send] via {between}"]
        lines += [info(node, text) for text in texts]
    return lines


def setting(name, value):
    return f"{name} set by environment to {value}" + ("." if isinstance(value, int) else "")


def nccl_test(nodes, bus, model="NVIDIA H100 80GB HBM3", largest=2**33):
    """An all-reduce in the layout of nccl-tests 2.13, which does not name the test."""
    ranks = 8 * len(nodes)
    lines = [f"# nThread 1 nGpus 1 minBytes 8 maxBytes {largest} step: 2(factor) warmup iters: 5 iters: 20", "#"]
    lines += [
        f"#  Rank {rank:2} Group  0 Pid {7000 + rank:6} on {nodes[rank // 8]:>10} device {rank % 8:2} [0x1{rank % 8}] {model}"
        for rank in range(ranks)
    ]
    lines += [
        "#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong"
    ]
    for size, share in ((largest // 1024, 0.3), (largest // 2, 0.98), (largest, 1)):
        algorithm = bus * share * ranks / (2 * (ranks - 1))
        half = f"{size / algorithm / 1000:7.0f}  {algorithm:6.2f}  {bus * share:6.2f}      0"
        lines.append(f"{size:12}  {size // 4:12}     float     sum      -1  {half}  {half}")
    return [*lines, "# Out of bounds values : 0 OK", f"# Avg bus bandwidth    : {bus * 0.76:g}", "#"]


def on_speed(diagnosis):
    return [(finding.id, *finding.nodes) for finding in diagnosis.findings if finding.id.startswith("perf.")]


def the_finding(diagnosis, name):
    """The only finding on speed, which is complete and has drained no node."""
    (finding,) = (each for each in diagnosis.findings if each.id.startswith("perf."))
    assert finding.id == name
    assert all((finding.evidence, finding.fix, finding.confirm))
    assert not diagnosis.responsible_nodes
    return finding
