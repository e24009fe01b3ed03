"""What two runs did differently. What only one of them shows is no difference."""

from collections.abc import Iterator

from gpu_attribution.engine.model.diagnosis import Diagnosis
from gpu_attribution.engine.model.sections.performance import Aspect, Difference, NcclSetup, Performance
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.wording import shorten


def setup_in(diagnosis: Diagnosis) -> NcclSetup:
    return (diagnosis.performance and diagnosis.performance.nccl) or NcclSetup()


def differences(diagnosis: Diagnosis, good: Diagnosis) -> Iterator[Difference]:
    own, other = setup_in(diagnosis), setup_in(good)
    ours, theirs = ({setting.name: setting.value for setting in setup.settings} for setup in (own, other))
    for name in sorted(ours.keys() | theirs.keys()):
        known = (name in ours or own.logged) and (name in theirs or other.logged)
        if known and ours.get(name) != theirs.get(name):
            yield Difference(aspect="setting", name=name, value=ours.get(name), baseline_value=theirs.get(name))
    good_traits = _traits(good)
    for (aspect, name), value in _traits(diagnosis).items():
        if value and (usual := good_traits[aspect, name]) and value != usual:
            shown, usual_shown = (shorten(str(each), 200) for each in (value, usual))
            yield Difference(aspect=aspect, name=name, value=shown, baseline_value=usual_shown)


def _traits(diagnosis: Diagnosis) -> dict[tuple[Aspect, str], str | int | None]:
    workload, performance, setup = diagnosis.workload, diagnosis.performance or Performance(), setup_in(diagnosis)
    tested = max((each.ranks or 0 for each in performance.bandwidths), default=None)
    return {
        ("version", "NCCL"): workload.nccl_version,
        ("version", "Driver"): workload.driver_version,
        ("version", "CUDA driver"): setup.cuda_driver,
        ("transport", "Network"): ", ".join(setup.networks),
        ("transport", "Transports"): ", ".join(setup.transports),
        ("transport", "Topology file"): performance.topology,
        ("placement", "Cluster"): workload.cluster,
        ("placement", "Partition"): workload.partition,
        ("placement", "GPU model"): workload.gpu_model,
        ("placement", "GPUs"): setup.ranks or tested or workload.gpu_count,
        ("placement", "Number of nodes"): len(workload.nodes) or setup.nodes,
        ("placement", "Nodes"): hostlist.fold(workload.nodes) if workload.nodes else performance.hosts,
        ("placement", "NVLink domains"): len(diagnosis.racks.domains) if diagnosis.racks else setup.nvlink_domains,
        ("workload", "Batch size"): performance.batch_size,
    }
