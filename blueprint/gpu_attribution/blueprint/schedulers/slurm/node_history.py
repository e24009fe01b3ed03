"""Asks Slurm's accounting when nodes were out of service, and how many nodes each cluster had."""

import contextlib
from collections.abc import Sequence
from datetime import UTC, datetime

from gpu_attribution.blueprint.evidence.sacct import read_time
from gpu_attribution.blueprint.fleet.reliability.outage_files import is_outage
from gpu_attribution.blueprint.schedulers.slurm.commands import Commands, format_time_argument
from gpu_attribution.blueprint.store.reliability.ledger import as_label
from gpu_attribution.blueprint.store.reliability.node_events import NodeStateEvent, WatchedPeriod
from gpu_attribution.engine import InputError
from gpu_attribution.engine.text import hostlist

_FIELDS = ("Cluster", "NodeName", "ClusterNodes", "TimeStart", "TimeEnd", "State", "Reason")


def node_history(
    commands: Commands, clusters: Sequence[str], since: int, until: int
) -> tuple[list[NodeStateEvent], list[WatchedPeriod]]:
    """The outages that overlap a period, and each cluster's size. Slurm records the size as events without a node."""
    start, end = (format_time_argument(datetime.fromtimestamp(time, UTC)) for time in (since, until + 1))
    named = [f"clusters={','.join(clusters)}"] if clusters else []
    rows = commands.show_events(_FIELDS, *named, f"start={start}", f"end={end}")
    events, watches = [], []
    for cluster, node, members, start, end, state, reason in rows:
        began, ended = _timestamp(start), _timestamp(end)
        if began and node and is_outage(state, reason):
            ended = ended and max(began, ended)
            events.append(NodeStateEvent(cluster, node, began, False, ended, state, as_label(reason)))
        elif began and not node:
            opens, closes = max(began, since), min(ended or until, until)
            if opens < closes:
                with contextlib.suppress(InputError):  # a cluster lists no nodes while its controller is down
                    watches.append(WatchedPeriod(cluster, False, opens, closes, len(hostlist.expand(members))))
    return events, sorted(watches)


def _timestamp(text: str) -> int | None:
    time = read_time(text, UTC)
    return int(time.timestamp()) if time else None
