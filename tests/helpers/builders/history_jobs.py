"""Synthetic jobs on a small fleet, which go through the real pipeline and store."""

import io
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from gpu_attribution.blueprint.core.backend import RetrySettings
from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.periods import parse_period
from gpu_attribution.blueprint.fleet.suspects.repairs import record_repair
from gpu_attribution.blueprint.fleet.suspects.survey import survey
from gpu_attribution.engine import Observation, Workload
from gpu_attribution.engine.text import hostlist
from helpers.support import BAD_ADDRESS, xid

NOW = datetime.fromtimestamp(int(time.time()), UTC)
UUID, OTHER_UUID = "GPU-0a0b0c0d-1111-2222-3333-444455556666", "GPU-ffffffff-1111-2222-3333-444455556666"
MMU_FAULT = "pid=700, name=secret_model, Ch 00000008, MMU Fault: ENGINE GRAPHICS faulted @ 0x7f_00000000. Fault is of type FAULT_PDE"
DOUBLE_BIT = xid(48, "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer")


def ago(hours):
    return NOW - timedelta(hours=hours)


def named(uuid, gpu="0000:3b:00"):
    return [f"NVRM: GPU at PCI:{gpu}: {uuid}", "NVRM: GPU Board Serial Number: 1650000000001"] if uuid else []


def retries(reporter, peer, more=" hca mlx5_1"):
    return f"{reporter}:7:9 [0] transport/net_ib.cc:1 NCCL WARN NET/IB: Got completion from peer {peer}<4> with status=12 opcode=0 len=0 vendor err 129 (Recv){more}"


class Fleet:
    """Sixteen nodes, which have each run jobs for three weeks."""

    def __init__(self, site, nodes="gpu-[1-16]"):
        self.site, self.number, self.logs = site, 100, {}
        self.nodes = nodes
        self.reconfigure()
        self.run(24 * 8, "ops", nodes, state="COMPLETED", hours=24 * 20)

    def reconfigure(self, **settings):
        self.service = self.site.configure(**settings).service()
        self.service.pipeline.collectors = {"logs": (self, RetrySettings())}

    def collect(self, request):
        for source, lines in self.logs[request.workload.id].items():
            stream = io.BytesIO("".join(f"{line}\n" for line in lines).encode())
            yield Observation(source=source, stream=stream, kind="series" if source == "metrics.json" else "log")

    def run(
        self,
        hours_ago,
        user,
        nodes="gpu-1",
        log=(),
        kernel=None,
        state="FAILED",
        hours=2,
        job=None,
        metrics=None,
        **more,
    ):
        """It ended so many hours ago. `kernel` has each node's lines, of a few seconds before that."""
        self.number += 1
        end, job = ago(hours_ago), job or str(self.number)
        stamp = (end - timedelta(seconds=20)).isoformat()
        self.logs[job] = {"job.log": log} if log else {}
        self.logs[job] |= {"metrics.json": [metrics]} if metrics else {}
        for node, lines in (kernel or {}).items():
            self.logs[job][f"{node}/syslog"] = [f"{stamp} {node} kernel: {line}" for line in lines]
        workload = Workload(id=job, cluster="lab", scheduler="slurm", name=f"project-of-{user}", user=user, state=state)
        workload = replace(workload, start=end - timedelta(hours=hours), end=end, nodes=hostlist.expand(nodes), **more)
        self.attempt = Attempt(workload=workload)
        self.answer = self.service.diagnose(self.attempt)
        return self.answer.record.diagnosis

    def bad_address(
        self, hours_ago, user, node="gpu-1", uuid=UUID, gpu="0000:3b:00", code=31, detail=MMU_FAULT, **more
    ):
        kernel = {node: [*named(uuid, gpu), xid(code, detail, gpu)]}
        return self.run(hours_ago, user, node, [f"[rank0]: {BAD_ADDRESS}"], kernel, **more)

    def memory_fault(self, hours_ago, user, node="gpu-1", uuid=UUID, **more):
        return self.run(hours_ago, user, node, kernel={node: [*named(uuid), DOUBLE_BIT]}, **more)

    def repair(self, hours_ago, name="gpu-1", **more):
        config = load_config(self.site.path)
        return record_repair(self.site.database, config, name, moment=ago(hours_ago).timestamp(), **more)

    def survey(self, racks=None):
        return survey(self.site.database, load_config(self.site.path), parse_period(None, None), racks=racks or {})

    def suspects(self):
        return sorted((each.kind, each.name) for each in self.survey().suspects)
