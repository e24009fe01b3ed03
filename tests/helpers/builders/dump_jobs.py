"""Synthetic Flight Recorder dumps, from a small model of how ranks enqueue calls and their GPUs finish them."""

import json
import pickle
from dataclasses import dataclass, field
from datetime import datetime

from helpers.support import DAY

NOON = datetime.fromisoformat(f"{DAY}T12:00:00Z").timestamp()


@dataclass
class Call:
    group: str
    name: str
    size: int = 64
    # For a send or a receive.
    peer: int | None = None
    sequence: int = 0
    done: bool = False


@dataclass
class World:
    """Each rank's CPU enqueues up to `ahead` calls before its GPU, which finishes them in order, with its peers."""

    groups: dict[str, list[int]]
    programs: dict[int, list[Call]]
    ahead: int = 6
    # By rank, the number of calls after which its CPU stops, or its watchdog sees nothing more finish.
    cpu_stops: dict[int, int] = field(default_factory=dict)
    gpu_dies: dict[int, int] = field(default_factory=dict)
    # The group and sequence number of a collective that never finishes.
    network_stops: tuple[str, int] | None = None

    def run(self):
        for program in self.programs.values():
            counts = {}
            for call in program:
                key = call.group, call.peer is None
                call.sequence = counts[key] = counts.get(key, 0) + 1
        self.finished = dict.fromkeys(self.programs, 0)
        while sum(self._advance(rank) for rank in self.programs):
            pass
        return self

    def enqueued(self, rank):
        return self.programs[rank][: min(self.finished[rank] + self.ahead, self.cpu_stops.get(rank, 10**9))]

    def _head(self, rank):
        return next(iter(self.enqueued(rank)[self.finished[rank] :]), None)

    def _advance(self, rank):
        call = self._head(rank)
        if call is None or (call.group, call.sequence) == self.network_stops:
            return False
        parties = self.groups[call.group] if call.peer is None else [rank, call.peer]
        for other in parties:
            head = self._head(other)
            if head is None or head.group != call.group or self.finished[other] >= self.gpu_dies.get(other, 10**9) + 8:
                return False
            if call.peer is None and (head.name, head.size, head.peer) != (call.name, call.size, None):
                return False
            if call.peer is not None and other != rank and (head.peer != rank or head.name == call.name):
                return False
        for other in parties:
            self._head(other).done = self.finished[other] < self.gpu_dies.get(other, 10**9)
            self.finished[other] += 1
        return True

    def dump(self, rank, *, only_active=False, backend="nccl", time=NOON, timeout=600):
        own = [name for name, ranks in self.groups.items() if rank in ranks]
        # As in real dumps, a group's id differs from rank to rank.
        ids = {name: index + rank % 3 for index, name in enumerate(own)}
        entries, status, calls = [], {}, self.enqueued(rank)
        for index, call in enumerate(calls):
            counts = status.setdefault(
                str(ids[call.group]), {"last_started_collective": -1, "last_completed_collective": -1}
            )
            counts["last_enqueued_collective"] = call.sequence
            if call.done:
                counts["last_completed_collective"] = call.sequence
            name, place = call.name, self.groups[call.group].index
            if call.peer is not None:
                name += f" {place(rank)}{'->' if name == 'send' else '<-'}{place(call.peer)}"
            entry = {
                "frames": [
                    {"name": "all_reduce", "filename": "/env/torch/distributed/distributed_c10d.py", "line": 3245},
                    {"name": "step", "filename": "/code/train.py", "line": 81},
                ],
                "record_id": index,
                "pg_id": ids[call.group],
                "process_group": (call.group, "undefined"),
                "collective_seq_id": call.sequence if call.peer is None else 0,
                "p2p_seq_id": 0 if call.peer is None else call.sequence,
                "profiling_name": f"{backend}:{name}",
                "time_created_ns": int(time) * 10**9 + (index - self.finished[rank]) * 10**6 + 10**8,
                "input_sizes": [[call.size]],
                "input_dtypes": ["Float"],
                "state": "completed" if call.done and backend != "gloo" else "scheduled",
                "retired": call.done,
                "timeout_ms": timeout * 1000,
                "is_p2p": call.peer is not None,
            }
            entries += [] if call.done and only_active else [entry]
        config = {name: {"name": name, "desc": "undefined", "ranks": str(self.groups[name])} for name in own}
        return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}

    def files(self, *, without=(), as_json=False, folder="traces", **options):
        save = (lambda values: json.dumps(values).encode()) if as_json else (lambda values: pickle.dumps(values, 2))
        ranks = (rank for rank in self.programs if rank not in without)
        return {f"{folder}/rank_{rank}": save(self.dump(rank, **options)) for rank in ranks}


def data_parallel(ranks=16, calls=20, **faults):
    programs = {rank: [Call("0", "all_reduce") for _ in range(calls)] for rank in range(ranks)}
    return World({"0": list(range(ranks))}, programs, **faults)


def three_dimensional(tensor=2, data=4, stages=2, steps=6, **faults):
    """Tensor-parallel neighbours, a pipeline, and data-parallel replicas."""
    stage_size = tensor * data
    ranks = range(stage_size * stages)
    groups, programs = {"0": list(ranks)}, {}

    def group(members):
        known = next((name for name, each in groups.items() if each == members and name != "0"), str(len(groups)))
        groups[known] = members
        return known

    for rank in ranks:
        first = rank - rank % stage_size
        near = group(list(range(rank - rank % tensor, rank - rank % tensor + tensor)))
        replicas = group(list(range(first + rank % tensor, first + stage_size, tensor)))
        pipe = group(list(range(rank % stage_size, len(ranks), stage_size)))
        programs[rank] = []
        for _ in range(steps):
            programs[rank] += [Call(pipe, "recv", peer=rank - stage_size)] if first else []
            programs[rank] += [Call(near, name) for name in ("_all_gather_base", "_reduce_scatter_base") * 2]
            programs[rank] += [Call(pipe, "send", peer=rank + stage_size)] if rank + stage_size in ranks else []
            programs[rank] += [Call(replicas, "all_reduce", 4096), Call("0", "all_reduce", 1)]
    return World(groups, programs, **faults)
