"""From a node's name to its scheduler and cluster."""

import difflib
import re
from typing import NamedTuple

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.features.advice.node_state import FOR_A_COMMAND, Present, cluster_of, roster_of
from gpu_attribution.blueprint.fleet.racks.topology_cache import atlas_of
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.history import repairs
from gpu_attribution.engine.errors import WrongCall
from gpu_attribution.engine.text.wording import listed, shorten

# It goes into paths, queries and commands.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)


class Place(NamedTuple):
    scheduler: str
    cluster: str | None
    present: Present


def find_node(database: Database | None, config: Config, node: str, cluster: str | None) -> Place:
    """A name is refused only if every scheduler answered, none has it, and no stored job ran on it."""
    if not _NAME.fullmatch(node):
        raise WrongCall(f"{shorten(node, 80)!r} is not the name of one node")
    places, names = [], set[str]()
    for scheduler, configured in _clusters(config, cluster):
        roster = roster_of(config, scheduler, configured, FOR_A_COMMAND)
        place = Place(scheduler, configured or _own_name(config, scheduler), roster.of(node))
        places.append((place, roster.as_of is not None))
        names.update(roster.states)
    if len(found := [place for place, _ in places if place.present.state]) > 1:
        clusters = listed([each.cluster or each.scheduler for each in found], 20)
        raise WrongCall(f"there is a node {node} on {clusters}; name its cluster")
    if found := found or [place for place, answered in places if not answered]:
        return found[0]
    if database:
        with database.reading() as connection:
            stored = repairs.clusters_of(connection, node)
        if retired := [place for place, _ in places if (place.cluster or "") in stored]:
            return retired[0]
    close = difflib.get_close_matches(node.lower(), sorted(names), 3)
    raise WrongCall(f"the scheduler knows no node {node}" + (f"; did you mean {' or '.join(close)}?" if close else ""))


def _clusters(config: Config, name: str | None) -> list[tuple[str, str | None]]:
    known = atlas_of(config).clusters()
    if name is None:
        return [(each.scheduler, each.cluster) for each in known]
    if named := [each for each in known if each.is_called(name, FOR_A_COMMAND)]:
        return [(each.scheduler, each.cluster) for each in named]
    if config.slurm.clusters or not _NAME.fullmatch(name) or all(each.scheduler != "slurm" for each in known):
        raise WrongCall(f"no cluster {shorten(name, 80)!r}, but {listed([each.name for each in known], 20)}")
    return [("slurm", name)]


def _own_name(config: Config, scheduler: str) -> str | None:
    return cluster_of(config, scheduler, None).own_name(FOR_A_COMMAND) if scheduler in ("slurm", "kueue") else None
