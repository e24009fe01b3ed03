"""Synthetic output of diagnostic tools, written from their documented line shapes."""

from helpers.support import DAY, diagnose, job, progress

# The utilities that the capture script needs.
BASIC_TOOLS = "awk cat cut date grep mkdir mktemp rm sleep sort tail tr uname".split()  # noqa: SIM905
BRAKE = {"HW Slowdown": "Active", "HW Power Brake Slowdown": "Active"}
HOT = {"HW Slowdown": "Active", "HW Thermal Slowdown": "Active"}
H100 = "NVIDIA H100 80GB HBM3"


def passed(files):
    """The diagnosis of a job that succeeded, with these files beside its log."""
    return diagnose({"job.toml": job("COMPLETED"), "slurm-77.out": progress(), **files})


def findings_with_nodes(diagnosis):
    return [(finding.id, list(finding.nodes)) for finding in diagnosis.findings]


def query(*gpus, time="12:05:00", date="Wed Mar  4", reasons="Clocks Event Reasons"):
    """Each GPU is the values in which it differs from a healthy one."""
    lines = ["", "==============NVSMI LOG==============", ""]
    lines += [f"Timestamp                                 : {date} {time} 2026"] if time else []
    lines += ["Driver Version                            : 570.124.06", ""]
    for index, changed in enumerate(gpus):

        def row(depth, name, usual, key=None, changed=changed):
            return f"{'    ' * depth}{name}".ljust(42) + f": {changed.get(key or name, usual)}"

        lines += [
            f"GPU 00000000:{0x18 + index:02X}:00.0",
            row(1, "Product Name", H100),
            "    MIG Mode",
            row(2, "Current", "Disabled", "MIG"),
            row(2, "Pending", "Disabled", "MIG"),
            row(1, "GPU UUID", f"GPU-{index}"),
            "    Inforom BBX Object Flush",
            row(2, "Latest Timestamp", "2025/01/02 03:04:05.678"),
            "    GPU Virtualization Mode",
            row(2, "Virtualization Mode", "N/A"),
            row(1, "GPU Recovery Action", "None"),
            f"    {reasons}",
            row(2, "SW Power Cap", "Not Active"),
            row(2, "HW Slowdown", "Not Active"),
            row(3, "HW Thermal Slowdown", "Not Active"),
            row(3, "HW Power Brake Slowdown", "Not Active"),
            row(2, "SW Thermal Slowdown", "Not Active"),
            f"    {reasons} Counters",
            row(2, "HW Thermal Slowdown", "120 us", "counter"),
            "    Remapped Rows",
            row(2, "Uncorrectable Error", 0),
            row(2, "Pending", "No"),
            row(2, "Remapping Failure Occurred", "No"),
            "    Clocks",
            row(2, "SM", "1980 MHz"),
            "    Max Clocks",
            row(2, "SM", "1980 MHz", "max"),
            "",
        ]
    return lines


def nvlink(*gpus, model=H100):
    """Each GPU is its links' speeds, with None for one that is inactive."""
    lines = []
    for index, speeds in enumerate(gpus):
        lines.append(f"GPU {index}: {model} (UUID: GPU-{index})")
        links = [f"\t Link {link}: {f'{speed} GB/s' if speed else '<inactive>'}" for link, speed in enumerate(speeds)]
        lines += links or ["NVML: Unable to retrieve NVLink information as all links are inActive"]
    return lines


def topology(link=lambda one, other: "NV18", near=range(8), gpus=8):
    """The GPUs in `near` have a NIC of their own."""
    names = [*(f"GPU{gpu}" for gpu in range(gpus)), *(f"NIC{nic}" for nic in range(len(near)))]
    lines = ["\t\x1b[4m" + "\t".join([*names, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]) + "\x1b[0m"]
    for gpu in range(gpus):
        cells = [" X " if gpu == other else link(*sorted((gpu, other))) for other in range(gpus)]
        cells += ["PIX" if gpu == owner else "NODE" for owner in near]
        lines.append("\t".join([f"GPU{gpu}", *cells, "0-51,104-155", "0", "", "N/A"]))
    return [*lines, "", "Legend:", "", "  X    = Self"]


def port(rate=400, layer="InfiniBand", model="MT4129", card=None, state=None, manager=1):
    return {"rate": rate, "layer": layer, "model": model, "card": card, "state": state, "manager": manager}


def ibstat(*ports):
    """A port whose rate is 0 is down."""
    lines = []
    for index, each in enumerate(ports):
        lines += [
            f"CA 'mlx5_{index}'",
            f"\tCA type: {each['model']}",
            "\tNumber of ports: 1",
            f"\tSystem image GUID: 0x{each['card'] or index}",
            "\tPort 1:",
            f"\t\tState: {each['state'] or ('Active' if each['rate'] else 'Down')}",
            f"\t\tPhysical state: {'LinkUp' if each['rate'] else 'Polling'}",
            f"\t\tRate: {each['rate'] or 10}",
            f"\t\tSM lid: {each['manager']}",
            f"\t\tLink layer: {each['layer']}",
        ]
    return lines


def turbostat(busy=4, mhz=3000, deep=0, vendor="intel"):
    """One interval of sixteen cores with two threads each. `deep` is the idle ones' time in their deepest state."""
    states = {"intel": "CPU%c1\tCPU%c6", "intel-without-c6": "CPU%c1", "amd": "C1%\tC2%"}[vendor]
    lines = [f"Core\tCPU\tAvg_MHz\tBusy%\tBzy_MHz\tTSC_MHz\t{states}", f"-\t-\t400\t12.50\t{mhz}\t3000\t87.50"]
    for core in range(16):
        load, asleep = (99.5, 0) if core < busy else (0.5, deep)
        last = f"\t{asleep:.2f}" if "\t" in states else ""
        lines.append(
            f"{core}\t{core}\t{load * mhz / 100:.0f}\t{load:.2f}\t{mhz}\t3000\t{100 - load - asleep:.2f}{last}"
        )
        lines.append(f"{core}\t{core + 16}\t3\t0.10\t{mhz}\t3000\t99.90")
    return lines


def perf_report(*rows, children=False, event="cycles:P"):
    """A row is its own share, its command and its symbol. With call graphs, each is said to call 40% more."""
    head = "# Children      Self" if children else "# Overhead"
    lines = ["# Total Lost Samples: 0", "#", f"# Samples: 412K of event '{event}'", "#"]
    lines += [f"{head}  Command   Shared Object      Symbol", "# ........  ........", "#"]
    for share, command, symbol in rows:
        shares = f"{share + 40:9.2f}%" * children + f"{share:9.2f}%"
        lines.append(f"{shares}  {command}  [kernel.kallsyms]  [k] {symbol}")
        lines += ["            |", "            |--31.00%--arm_smmu_cmdq_issue_cmdlist", ""] * 12 * children
    return lines


def script_header(node, *settings, time="11:00:00", place="container", job="77"):
    return ["### attribution capture", f"node={node}", f"job={job}", f"date {DAY}T{time}Z", f"place={place}", *settings]


def labelled(outputs):
    """Several speakers' lines, taking turns."""
    longest = max(map(len, outputs.values()))
    return [label + lines[at] for at in range(longest) for label, lines in outputs.items() if at < len(lines)]
