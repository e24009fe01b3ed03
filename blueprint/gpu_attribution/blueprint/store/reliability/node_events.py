"""When nodes were out of service, and for which periods that is known."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, case, delete, func, or_, select

from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.fleet_tables import node_events, node_watches

# Beyond this many, it is quicker to read every node's events than to name the nodes.
_MOST_NAMED = 500


class NodeStateEvent(NamedTuple):
    cluster: str
    node: str
    started: int
    imported: bool
    ended: int | None
    state: str = ""
    reason: str = ""


class WatchedPeriod(NamedTuple):
    cluster: str
    imported: bool
    since: int
    until: int
    nodes: int
    guessed: bool = False


class NodeEventStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def since(self, time: int, cluster: str | None, nodes: Collection[str] | None = None) -> list[NodeStateEvent]:
        """Those that had not ended by then."""
        query = select(node_events).where(or_(node_events.c.ended.is_(None), node_events.c.ended >= time))
        query = query if cluster is None else query.where(node_events.c.cluster == cluster)
        wanted = None if nodes is None else set(nodes)
        if wanted is not None and len(wanted) <= _MOST_NAMED:
            query = query.where(node_events.c.node.in_(wanted))
        with self._database.reading() as connection:
            found = map(NodeStateEvent._make, connection.execute(query).all())
        return [event for event in found if wanted is None or event.node in wanted]

    def watches(self, cluster: str | None = None) -> list[WatchedPeriod]:
        query = select(node_watches).order_by(node_watches.c.since)
        query = query if cluster is None else query.where(node_watches.c.cluster == cluster)
        with self._database.reading() as connection:
            return list(map(WatchedPeriod._make, connection.execute(query)))

    def add(self, events: Iterable[NodeStateEvent], watches: Sequence[WatchedPeriod], *, replace: bool = False) -> int:
        """How many events are new. With `replace`, all that was imported for these clusters goes first."""
        adding, table = self._database.insert(node_events), node_events.c
        # An older export, in which the node was still out, does not undo its repair.
        changes = {"ended": func.coalesce(adding.excluded.ended, table.ended)}
        told = adding.excluded.reason != ""
        statement = adding.on_conflict_do_update(
            index_elements=list(node_events.primary_key),
            set_=changes
            | {name: case((told, adding.excluded[name]), else_=table[name]) for name in ("state", "reason")},
        )
        rows = [event._asdict() for event in distinct(events)]
        count = select(func.count()).select_from(node_events)
        with self._database.writing() as connection:
            for each in (node_events, node_watches) if replace else ():
                own = each.c.cluster.in_({watch.cluster for watch in watches})
                connection.execute(delete(each).where(own, each.c.imported))
            for watch in watches:
                _watch(connection, watch)
            before = connection.scalar(count) or 0
            if rows:
                connection.execute(statement, rows)
            return (connection.scalar(count) or 0) - before


def distinct(events: Iterable[NodeStateEvent]) -> list[NodeStateEvent]:
    """Of those that begin together on one node, the one that is known to have ended last."""
    ordered = sorted(events, key=lambda event: (*event[:4], event.ended or 0, event.reason))
    return list({event[:4]: event for event in ordered}.values())


def _watch(connection: Connection, new: WatchedPeriod) -> None:
    """The latest word on a cluster's size holds, and voids a guess. Neighbours of one size become one row."""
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
