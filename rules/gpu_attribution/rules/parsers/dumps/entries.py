"""Sums a dump's thousands of entries up as a `Dump`. Anything in them may be of the wrong type, or huge."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, TypeVar

from gpu_attribution.rules.parsers.dumps.model import Call, Dump, Group, Operation, Position

Entry = dict[str, Any]
T = TypeVar("T")

_MOST_ENTRIES = 200_000
_MOST_GROUPS = 256
_MOST_RANKS = 2**20
_RECENT = 32
# Transfers to different peers finish in any order, but not this far out of it.
_OVERTAKEN = 8
_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "reduce", "all_gather_base", "reduce_scatter_base")
_TRANSFER = re.compile(r"(send|recv) \d{1,7}(?:->|<-)(\d{1,7})")
_LIBRARY = re.compile(r"/torch/|^\?\?$|\.(?:so|cpp|h|c)\b")
_YEAR_9000 = 2.2e11


def summarise(values: Any, rank: int, shared: dict[Any, Any]) -> Dump:
    config, entries = values.get("pg_config") or {}, (values.get("entries") or [])[-_MOST_ENTRIES:]
    counts = {str(pg_id): _counts(status) for pg_id, status in (values.get("pg_status") or {}).items()}
    by_id: defaultdict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_id[entry["pg_id"]].append(entry)
    if max(len(config), len(by_id), len(counts)) > _MOST_GROUPS:
        raise ValueError(f"more than {_MOST_GROUPS} process groups")
    positions: dict[Group, Position] = {}
    waits: list[Call] = []
    for pg_id, own in by_id.items():
        completed = counts.pop(str(pg_id), (None, None))[1]
        transfers = [entry for entry in own if entry.get("is_p2p")]
        collectives = [entry for entry in own if not entry.get("is_p2p")] if transfers else own
        waits += _unfinished_transfers(transfers, completed, shared)
        if collectives:
            # A group's one count is of whichever kind of call came last.
            position = _position(collectives, None if transfers else completed, bool(transfers), shared)
            positions[position.last.group] = position
            waits += filter(None, [position.unfinished])
    return Dump(
        rank=rank,
        members={_text(name): _members(each["ranks"], shared) for name, each in config.items()},
        descriptions={_text(name): _once(_text(each.get("desc", "")), shared) for name, each in config.items()},
        positions=positions,
        waits=sorted(waits, key=lambda call: call.time or 0),
        last=_call(entries[-1], shared) if entries else None,
        nameless_counts=tuple(counts.values()),
    )


def _position(entries: Sequence[Entry], counted: int | None, has_transfers: bool, shared: dict[Any, Any]) -> Position:
    last = _call(entries[-1], shared)
    has_events = not last.group.is_gloo
    seen = next((_sequence(entry) for entry in reversed(entries) if entry.get("state") == "completed"), -1)
    completed = max(seen, counted or -1) if has_events else -1
    if completed >= 0 or (has_events and counted is not None):
        # They finish in order. One that is retired and not completed has timed out.
        unfinished = None
        for entry in reversed(entries):
            if _sequence(entry) <= completed:
                break
            unfinished = entry
    else:
        unfinished = next((entry for entry in entries if not entry.get("retired")), None)
    # The calls of one batch share a number, and the last stands for them all.
    recent = {_sequence(entry): entry for entry in entries[-_RECENT:]}
    waiting = _call(unfinished, shared) if unfinished else None
    numbers = range(max(min(recent), last.sequence - _RECENT + 1), last.sequence + 1)
    operations = tuple(_operation(recent[number], shared) if number in recent else None for number in numbers)
    return Position(last, waiting, completed, _once(operations, shared), has_transfers)


def _unfinished_transfers(entries: Sequence[Entry], counted: int | None, shared: dict[Any, Any]) -> Iterator[Call]:
    """The parts of a batch are never marked as finished: only the entry that closes it is."""
    batches = Counter(entry.get("p2p_seq_id") for entry in entries)
    first: dict[str, Entry] = {}
    for entry in entries:
        name, number = _text(entry["profiling_name"]), entry.get("p2p_seq_id", 0)
        if entry.get("state") == "completed" or (entry.get("retired") and number <= (counted or number)):
            first.pop(name, None) if _TRANSFER.search(name) else first.clear()
        elif counted is None or counted - number < (0 if batches[number] > 1 else _OVERTAKEN):
            first.setdefault(name, entry)
    calls = (_call(entry, shared) for entry in list(first.values())[:_MOST_GROUPS])
    return (call for call in calls if call.peer is not None)


def _call(entry: Entry, shared: dict[Any, Any]) -> Call:
    backend, _, name = _text(entry["profiling_name"]).rpartition(":")
    group, transfer = entry["process_group"], _TRANSFER.fullmatch(name)
    time, timeout = entry.get("time_created_ns", 0) / 1e9, entry.get("timeout_ms", 0) / 1e3
    return Call(
        group=_once(Group(backend == "gloo", _text(group[0] if isinstance(group, list) else group)), shared),
        sequence=int(entry.get("p2p_seq_id", 0)) if transfer else _sequence(entry),
        operation=Operation(transfer[1]) if transfer else _operation(entry, shared),
        time=time if 0 < time < _YEAR_9000 else None,
        timeout=timeout if 0 < timeout < 1e8 else None,
        started=entry.get("state") == "started",
        peer=int(transfer[2]) if transfer else None,
        code=_once(_code(entry.get("frames") or []), shared),
    )


def _operation(entry: Entry, shared: dict[Any, Any]) -> Operation:
    name = _text(entry["profiling_name"]).rpartition(":")[2].lstrip("_").replace("all_reduce_barrier", "barrier")
    shapes, types = entry.get("input_sizes") or [], entry.get("input_dtypes") or [""]
    if name not in _SAME_SIZE_EVERYWHERE or len(shapes) != 1 or not isinstance(shapes[0], list):
        return _once(Operation(name), shared)
    elements = prod(map(int, shapes[0][:16]))
    return _once(Operation(name, f"{elements:,} {_text(types[0]) or 'elements'}"), shared)


def _code(frames: Sequence[Entry]) -> str | None:
    for frame in frames[:64]:
        if not _LIBRARY.search(path := _text(frame["filename"][-200:])):
            return f"{_text(frame['name'])} ({path.rpartition('/')[2]}:{int(frame['line'])})"
    return None


def _sequence(entry: Entry) -> int:
    return int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"])


def _counts(status: Entry) -> tuple[int, int]:
    return int(status["last_enqueued_collective"]), int(status["last_completed_collective"])


def _members(ranks: Any, shared: dict[Any, Any]) -> tuple[int, ...]:
    """Every dump lists the whole world, so each list is parsed and kept once."""
    key = ("ranks", ranks if isinstance(ranks, str) else ",".join(map(_text, ranks[:_MOST_RANKS])))
    if key not in shared:
        shared[key] = tuple(map(int, re.findall(r"\d+", key[1])))
        if max(shared[key], default=0) >= _MOST_RANKS:
            del shared[key]
            raise ValueError(f"a rank above {_MOST_RANKS:,}")
    members: tuple[int, ...] = shared[key]
    return members


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError(f"a {type(value).__name__} where a name should be")
    return value[:200] if isinstance(value, str) else str(value)


def _once(value: T, shared: dict[Any, Any]) -> T:
    """Ranks mostly make the same calls."""
    kept: T = shared.setdefault((type(value), value), value)
    return kept
