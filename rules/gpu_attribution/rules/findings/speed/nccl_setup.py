"""Sums up how NCCL was set up over all of a job's nodes."""

from gpu_attribution.engine.correlate.timeline import Timeline
from gpu_attribution.engine.model.sections.evidence import Evidence
from gpu_attribution.engine.model.sections.performance import NcclSetup, Setting
from gpu_attribution.engine.text.wording import natural_order, printable, shorten
from gpu_attribution.rules.findings.hardware.node_facts import described_nodes
from gpu_attribution.rules.findings.speed.nccl_log import Notes, notes_of
from gpu_attribution.rules.findings.speed.nccl_tests import runs_of
from gpu_attribution.rules.findings.speed.transports import uses_multi_node_nvlink

_MOST_SETTINGS, _MOST_VALUES = 64, 4
# These differ from run to run, or only say what is logged.
_INCIDENTAL = ("NCCL_DEBUG", "NCCL_COMM_ID", "NCCL_HOSTID", "NCCL_VERSION", "NCCL_TOPO_DUMP", "NCCL_GRAPH_DUMP")


def setup_of(job: Timeline) -> NcclSetup | None:
    notes = notes_of(job)
    containers = [node.container.evidence for node in described_nodes(job) if node.container]
    started = [said.evidence for said in (notes.of("nccl-network") or notes.of("nccl-rdma-devices"))[:1]]
    driver = max(map(int, notes.values("nccl-cuda-driver", "version")), default=None)
    setup = NcclSetup(
        settings=_settings(job, notes),
        networks=tuple(map(printable, notes.values("nccl-network", "network")[:_MOST_VALUES])),
        transports=_transports(notes),
        cuda_driver=f"{driver // 1000}.{driver % 1000 // 10}" if driver else None,
        logged=next(iter(started + containers), None),
        nodes=notes.most("nodes") or max((len(run.nodes) for run in runs_of(job)), default=0) or None,
        ranks=notes.most("ranks"),
        nvlink_domains=len(notes.nvlink_domains()) or None,
    )
    return None if setup == NcclSetup(nodes=setup.nodes) else setup


def _settings(job: Timeline, notes: Notes) -> tuple[Setting, ...]:
    """What NCCL says that it read; else what the container's environment holds."""
    found: dict[str, dict[str, Evidence]] = {}
    for said in (*notes.of("nccl-setting"), *notes.of("nccl-ib-devices-chosen")):
        values = found.setdefault(said.fields["name"], {})
        if said.fields["value"] not in values and len(values) < _MOST_VALUES:
            values[said.fields["value"]] = said.evidence
    logged = set(found)
    for container in (node.container for node in described_nodes(job) if node.container):
        for name in container.variables.keys() - logged:
            found.setdefault(name, {}).setdefault(container.variables[name], container.evidence)
    names = sorted(name for name in found if not name.startswith(_INCIDENTAL))[:_MOST_SETTINGS]
    return tuple(_setting(name, found[name]) for name in names)


def _setting(name: str, values: dict[str, Evidence]) -> Setting:
    # With its name, so that a secret is known for one.
    shown = (printable(f"{name}={value}").partition("=")[2] for value in sorted(values, key=natural_order))
    return Setting(name=printable(name), value=shorten(" | ".join(shown), 300), evidence=next(iter(values.values())))


def _transports(notes: Notes) -> tuple[str, ...]:
    found = {f"NET/{network}/GDRDMA" for network in notes.values("nccl-via-gpudirect", "network")[:_MOST_VALUES]}
    found |= {f"NET/{network}" for network in notes.values("nccl-via-host-memory", "network")[:_MOST_VALUES]}
    found |= {name for name, note in (("P2P", "nccl-via-p2p"), ("SHM", "nccl-via-shared-memory")) if notes.of(note)}
    return tuple(sorted(map(printable, found | {"P2P/MNNVL"} if uses_multi_node_nvlink(notes) else found)))
