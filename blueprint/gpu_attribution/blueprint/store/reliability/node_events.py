"""Stores when nodes were out of service, and for which periods that is known."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, case, delete, func, or_, select

from gpu_attribution.blueprint.store.database import Repository, equals_if_given
from gpu_attribution.blueprint.store.fleet_tables import node_events, node_watches

# The primary key of `node_events`.
EVENT_KEY = attrgetter("cluster", "node", "started", "imported")
# Beyond this many nodes, reading every node's events is quicker than listing the nodes in the query.
_MAX_NODES_IN_QUERY = 500


class NodeStateEvent(NamedTuple):
    """A time that a node was out of service. `imported` is true if it came from a file, and not from the scheduler."""

    cluster: str
    node: str
    started: int
    imported: bool
    ended: int | None
    state: str = ""
    reason: str = ""


class WatchedPeriod(NamedTuple):
    """A period for which all of a cluster's node events are known, and how many nodes the cluster had then."""

    cluster: str
    imported: bool
    since: int
    until: int
    nodes: int
    guessed: bool = False


class NodeEventStore(Repository):
    def since(self, time: int, cluster: str | None, nodes: Collection[str] | None = None) -> list[NodeStateEvent]:
        """Returns the events that had not ended by that time."""
        query = select(node_events).where(or_(node_events.c.ended.is_(None), node_events.c.ended >= time))
        query = query.where(equals_if_given(node_events.c.cluster, cluster))
        wanted = None if nodes is None else set(nodes)
        if wanted is not None and len(wanted) <= _MAX_NODES_IN_QUERY:
            query = query.where(node_events.c.node.in_(wanted))
        found = map(NodeStateEvent._make, self._database.rows(query))
        return [event for event in found if wanted is None or event.node in wanted]

    def watches(self, cluster: str | None = None) -> list[WatchedPeriod]:
        query = select(node_watches).where(equals_if_given(node_watches.c.cluster, cluster))
        return list(map(WatchedPeriod._make, self._database.rows(query.order_by(node_watches.c.since))))

    def add(self, events: Iterable[NodeStateEvent], watches: Sequence[WatchedPeriod], *, replace: bool = False) -> int:
        """Returns how many events are new. `replace` first deletes all that was imported for these clusters."""
        insert, table = self._database.insert(node_events), node_events.c
        # An older export, in which the node was still out, does not undo its repair.
        changes: dict[str, Any] = {"ended": func.coalesce(insert.excluded.ended, table.ended)}
        has_reason = insert.excluded.reason != ""
        changes |= {name: case((has_reason, insert.excluded[name]), else_=table[name]) for name in ("state", "reason")}
        statement = insert.on_conflict_do_update(index_elements=list(node_events.primary_key), set_=changes)
        rows = [event._asdict() for event in remove_duplicates(events)]
        count = select(func.count()).select_from(node_events)
        with self._database.writing() as connection:
            if replace:
                clusters = {watch.cluster for watch in watches}
                for each in (node_events, node_watches):
                    connection.execute(delete(each).where(each.c.cluster.in_(clusters), each.c.imported))
            for watch in watches:
                _add_watched_period(connection, watch)
            before = connection.scalar(count) or 0
            if rows:
                connection.execute(statement, rows)
            return (connection.scalar(count) or 0) - before


def remove_duplicates(events: Iterable[NodeStateEvent]) -> list[NodeStateEvent]:
    """Of the events that start together on one node, keeps the one that is known to have ended last."""
    ordered = sorted(events, key=lambda event: (*EVENT_KEY(event), event.ended or 0, event.reason))
    return list({EVENT_KEY(event): event for event in ordered}.values())


def _add_watched_period(connection: Connection, new: WatchedPeriod) -> None:
    """The new size replaces older ones where they overlap, and any guess that it touches. Equal sizes are merged."""
    table = node_watches.c
    near = delete(node_watches).where(table.cluster == new.cluster, table.imported == new.imported)
    near = near.where(table.since <= new.until, table.until >= new.since)
    rest: list[WatchedPeriod] = []
    since, until = new.since, new.until
    for old in map(WatchedPeriod._make, connection.execute(near.returning(node_watches)).all()):
        if (old.nodes, old.guessed) == (new.nodes, new.guessed):
            since, until = min(since, old.since), max(until, old.until)
        elif not (old.guessed and old.since < new.until and new.since < old.until):
            rest += old._replace(until=new.since), old._replace(since=new.until)
    if kept := [each for each in (*rest, new._replace(since=since, until=until)) if each.since < each.until]:
        connection.execute(node_watches.insert(), [each._asdict() for each in kept])
