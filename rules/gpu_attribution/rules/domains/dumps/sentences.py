"""Words for what the dumps show. A dump has no lines to quote, so its evidence is worded from its values."""

from collections.abc import Iterable

from gpu_attribution.engine.text.wording import name_ranks, to_ranges
from gpu_attribution.rules.domains.dumps.roster import Roster
from gpu_attribution.rules.domains.dumps.waits import End
from gpu_attribution.rules.parsers.dumps.model import Call, Dump

_PROBLEMS = {
    "absent": "{ranks} never entered {call}, in which {waiting} waited",
    "frozen": "the GPU work of {ranks} stopped at {call}, which {waiting} had {reached}",
    "unfinished": "{ranks} never finished {call}, which {waiting} did",
    "alone": "only {ranks} called {call}, and {waiting} did not",
    "no_dump": "every rank with a dump waited in {call}, and {ranks} left no dump",
    "all_inside": "no rank with a dump was late for {call}, and it did not finish",
}


def ranks(numbers: Iterable[int]) -> str:
    return name_ranks(to_ranges(numbers))


def call_name(roster: Roster, call: Call) -> str:
    if call.peer is None:
        return f"{call.operation.name} {call.sequence} of {roster.title(call.group)}"
    members = roster.members(call.group)
    peer = f"rank {members[call.peer]}" if call.peer < len(members) else "a peer"
    transfer = "send to" if call.operation.name == "send" else "receive from"
    return f"the {transfer} {peer} in {roster.title(call.group)}"


def problem(roster: Roster, end: End, culprits: Iterable[int]) -> str:
    if end.kind == "mismatch":
        sides = " and ".join(f"{ranks(own)} called {operation}" for operation, own in end.sides[:3])
        return f"at collective {end.call.sequence} of {roster.title(end.call.group)}, {sides}"
    if end.kind == "circle":
        calls = (f"{ranks(own)} in {call_name(roster, call)}" for call, own in end.sides[:3] if isinstance(call, Call))
        return f"the ranks wait for each other: {' and '.join(calls)}"
    if end.kind == "absent" and end.call.peer is not None:
        return f"{ranks(end.waiting)} waited in vain in {call_name(roster, end.call)}"
    first_waiter = roster.dumps.get(end.waiting[0]) if end.waiting else None
    begun = first_waiter is not None and any(call.started for call in first_waiter.waits)
    return _PROBLEMS[end.kind].format(
        ranks=ranks(culprits),
        call=call_name(roster, end.call),
        waiting=ranks(end.waiting),
        reached="begun" if begun else "finished",
    )


def standing(roster: Roster, dump: Dump, head: Call | None) -> str:
    if call := head or dump.last:
        place = f", from {call.code}" if call.code else ""
        size = f" ({call.operation.size})" if call.operation.size else ""
        state = "oldest unfinished call" if head else "idle after its last call"
        return f"rank {dump.rank}: {state}{place}: {call_name(roster, call)}{size}"
    return f"rank {dump.rank}: no unfinished call in any group"
