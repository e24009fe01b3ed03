"""Asks Slurm's accounting when nodes were out of service, and how many nodes each cluster had."""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime

from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, format_time_argument
from gpu_attribution.blueprint.store.reliability.entries import as_label
from gpu_attribution.blueprint.store.reliability.node_events import NodeStateEvent, WatchedPeriod
from gpu_attribution.engine import InputError
from gpu_attribution.engine.text import hostlist

# The reason comes last, since it may hold the delimiter.
_FIELDS = ("Cluster", "NodeName", "ClusterNodes", "TimeStart", "TimeEnd", "State", "Reason")


def is_outage(state: str, reason: str) -> bool:
    """Power saving and nodes that are yet to be installed leave events too."""
    return reason.lower() not in ("powered down", "future") and not state.upper().startswith("FUT")


def node_history(
    commands: Commands, clusters: Sequence[str], since: int, until: int
) -> tuple[list[NodeStateEvent], list[WatchedPeriod]]:
    """Every event that overlaps the period. A cluster has its own for each stretch in which it kept its nodes."""
    start, end = (format_time_argument(datetime.fromtimestamp(time, UTC)) for time in (since, until + 1))
    named = [f"clusters={','.join(clusters)}"] if clusters else []
    selection = (*named, f"start={start}", f"end={end}", f"format={','.join(_FIELDS)}")
    output = commands.run("sacctmgr", "--parsable2", "--noheader", "show", "event", *selection)
    rows = [values for line in output.split("\n") if len(values := line.split("|", len(_FIELDS) - 1)) == len(_FIELDS)]
    events, watches = [], []
    for cluster, node, members, start, end, state, reason in rows:
        began, ended = (int(time.timestamp()) if (time := read_time(text, UTC)) else None for text in (start, end))
        if began and node and is_outage(state, reason):
            events.append(
                NodeStateEvent(cluster, node, began, False, ended and max(began, ended), state, as_label(reason))
            )
        elif began and not node and (opens := max(began, since)) < (closes := min(ended or until, until)):
            with contextlib.suppress(InputError):  # it lists no nodes while its controller is down
                watches.append(WatchedPeriod(cluster, False, opens, closes, len(hostlist.expand(members))))
    return events, sorted(watches)
