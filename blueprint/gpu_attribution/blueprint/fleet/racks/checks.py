"""Says whether NVLink domains were found. Most clusters have none, so that is no fault."""

from collections.abc import Iterator

from gpu_attribution.blueprint.core.backend import Check
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.fleet.racks.status import HOW_TO_GIVE_DOMAINS
from gpu_attribution.blueprint.fleet.topology.cache import ClusterRacks, atlas_of
from gpu_attribution.engine.text.wording import listed, plural


def check_racks(config: Config) -> Iterator[Check]:
    clusters = atlas_of(config).clusters() if config.racks.enabled else []
    for racks in clusters:
        yield _check(f"racks of {racks.name}" if len(clusters) > 1 else "racks", racks, config)


def _check(subject: str, racks: ClusterRacks, config: Config) -> Check:
    patience = 4 * config.racks.timeout
    fleet, problem = racks.domains.get(patience)
    if problem and config.racks.file:
        return Check(subject, "failed", problem, "Correct racks.file, or the file that it names.")
    if not (fleet and fleet.domains):
        why = f" ({problem})." if problem else f". {HOW_TO_GIVE_DOMAINS}"
        return Check(subject, "ok", f"no NVLink domains found, so no spare is named{why}")
    found = f"{plural(len(fleet.domains), 'NVLink domain')} with {plural(len(fleet.node_domains), 'node')}"
    found += f", from {fleet.source}"
    present, problem = racks.present.get(patience)
    if problem or not present:
        return Check(subject, "warning", f"{found}; {problem}", "Without the nodes' states, no spare is named.")
    if racks.source and (unknown := [node for node in fleet.node_domains if node not in present[1]]):
        # One file may serve several clusters.
        shared = config.racks.file and len(atlas_of(config).clusters()) > 1 and len(unknown) < len(fleet.node_domains)
        if not shared:
            fix = "Spell nodes as the scheduler does. On Slurm, a node must be in a partition."
            return Check(subject, "warning", f"{found}; the scheduler does not list {listed(unknown)}", fix)
    return Check(subject, "ok", found)
