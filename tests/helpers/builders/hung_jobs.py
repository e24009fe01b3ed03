"""Synthetic output of `py-spy dump` and `ncclras`, in the layout that their sources give it."""

import json

PROGRAM = ["train (train.py:40)", "<module> (train.py:90)"]
ALL_REDUCE = [
    "all_reduce (torch/distributed/distributed_c10d.py:2806)",
    "wrapper (torch/distributed/c10d_logger.py:81)",
    *PROGRAM,
]
BARRIER = ["barrier (torch/distributed/distributed_c10d.py:4640)", "save (train.py:70)", "<module> (train.py:90)"]
LOADER = [
    "wait (threading.py:324)",
    "get (queue.py:180)",
    "__next__ (torch/utils/data/dataloader.py:708)",
    "train (train.py:31)",
    "<module> (train.py:90)",
]
ITEM = ["train (train.py:44)", "<module> (train.py:90)"]
FORWARD = ["forward (model.py:12)", "train (train.py:35)", "<module> (train.py:90)"]
TORCHRUN = [
    "_invoke_run (torch/distributed/elastic/agent/server/api.py:870)",
    "launch_agent (torch/distributed/launcher/api.py:261)",
    "<module> (torchrun:8)",
]
OTHER_THREAD = ["wait (threading.py:324)", "run (tqdm/_monitor.py:60)", "_bootstrap (threading.py:973)"]


def dump(frames, pid=500, parent=None, values=()):
    """`values` are the lines that --locals adds below the first frame."""
    first, *rest = (f"    {frame}" for frame in frames)
    return [
        f"Process {pid}: /opt/venv/bin/python -u train.py",
        "Python v3.10.12 (/usr/bin/python3.10)",
        *([f"Parent Process {parent}: /opt/venv/bin/python"] if parent else []),
        "",
        f'Thread {pid} (idle): "MainThread"',
        first,
        *(["        Locals:"] if values else []),
        *(f"            {value}" for value in values),
        *rest,
        f'Thread {pid + 1000} (idle): "Thread-1"',
        *(f"    {frame}" for frame in OTHER_THREAD),
    ]


def dump_json(frames, pid=500):
    def thread(name, texts):
        parts = (text.rstrip(")").replace(" (", ":").split(":") for text in texts)
        listed = [
            {"name": f, "filename": f"/app/{path}", "short_filename": path, "line": int(n)} for f, path, n in parts
        ]
        return {
            "pid": pid,
            "thread_id": 1,
            "thread_name": name,
            "os_thread_id": None,
            "active": False,
            "frames": listed,
        }

    return json.dumps([thread("Thread-1", OTHER_THREAD), thread("MainThread", frames)], indent=2)


def captured(node, time, *rounds, first_rank=0, more=()):
    """What the capture script saves. Each round lists the stacks of the node's ranks."""
    lines = ["### attribution capture", f"node={node}", "job=77", f"date {time}", f"addresses=10.0.0.{node[-1]} "]
    for stacks in rounds:
        for index, frames in enumerate(stacks):
            lines.append(f"### py-spy dump: pid {500 + index}, parent 400, rank {first_rank + index}, at {time}")
            lines += dump(frames, 500 + index)[1:]
    return [*lines, *more, "### end of attribution capture"]


def process(rank):
    """Four ranks run on each node."""
    return f"GPU {rank % 4} managed by process {500 + rank % 4} on node 10.0.0.{rank // 4 + 1}"


def ras(errors=(), warnings=(), groups=((1, 16),)):
    """A job of 16 ranks. Each group is a number of communicators, and their size."""
    return [
        "NCCL version 2.28.9 compiled with CUDA 12.9",
        "CUDA runtime version 12090, driver version 13000",
        "",
        *("Job summary", "===========", ""),
        "  Nodes  Processes         GPUs  Processes     GPUs",
        "(total)   per node  per process    (total)  (total)",
        "      4          4            1         16       16",
        *("", "Communicators... (0.012s)", "=============", ""),
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors",
        "    #  in group  per comm  per node  per comm  in group",
        *(
            f"{index:5}  {count:8}         4       3-4  {size:8}        16   RUNNING  MISMATCH"
            for index, (count, size) in enumerate(groups)
        ),
        *("", "Errors", "======", "", *errors),
        *("Warnings", "========", "", *warnings),
    ]


def behind(rank, count=6650, name="#0-0 (27a079b828ff1a75)", size=16, as_rank=None):
    return [
        f"{name} MISMATCH",
        "  Communicator ranks have different AllReduce operation counts",
        f"  {size - 1} ranks have launched up to operation {count}",
        f"  Rank {rank if as_rank is None else as_rank} has launched up to operation {count - 1} -- {process(rank)}",
        "",
    ]


def ras_json(counts, time="2026-03-04 12:00:00", errors=(), dead=()):
    """One communicator. `errors` maps ranks to their asynchronous errors."""

    def entry(rank, **rest):
        return {"rank": rank, "host": f"10.0.0.{rank // 4 + 1}", "pid": 500 + rank % 4, "cuda_dev": rank % 4, **rest}

    flags = {"init_state": 0, "finalize_called": False, "destroy_flag": False, "abort_flag": False}
    ranks = [
        entry(
            rank,
            status=flags | {"async_error": dict(errors).get(rank, 0)},
            collective_counts={"Broadcast": 2, "AllReduce": count},
        )
        for rank, count in enumerate(counts)
        if rank not in dead
    ]
    missing = [entry(rank, status={"unresponsive": True, "considered_dead": True}) for rank in dead]
    communicator = {"hash": "0xae94423cfbb2ef4a", "size": len(counts), "ranks": ranks, "missing_ranks": missing}
    header = {"nccl_version": "2.29.1", "cuda_runtime_version": 13000, "cuda_driver_version": 13000, "timestamp": time}
    return json.dumps(header | {"communicators": [communicator]}, indent=2)
