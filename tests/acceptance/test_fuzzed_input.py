"""Whatever a parser is given, it gives a result or one of the errors that a user is shown. See mutation.py."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile
from contextlib import suppress
from datetime import UTC
from functools import cache, partial
from types import SimpleNamespace

import pytest
from hypothesis import given

from gpu_attribution.blueprint.core.compression import zstd
from gpu_attribution.blueprint.diagnosis.from_files import analyse_evidence, analyse_files
from gpu_attribution.blueprint.evidence.evidence_set import EvidenceItem, EvidenceSet
from gpu_attribution.blueprint.evidence.job_file import JobFile
from gpu_attribution.blueprint.evidence.manifest import Header
from gpu_attribution.blueprint.evidence.sacct import parse_sacct
from gpu_attribution.blueprint.evidence.spool import InMemory
from gpu_attribution.blueprint.fleet.reliability.outage_files import ImportOptions, read_events, watched_periods
from gpu_attribution.blueprint.fleet.suspects.cabling import Cabling, read_cables
from gpu_attribution.blueprint.schedulers.slurm import output_paths
from gpu_attribution.blueprint.schedulers.slurm.accounting import as_attempt, jobs_in
from gpu_attribution.blueprint.schedulers.slurm.commands import Controller, node_states
from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.cli.render.report import render_events, render_report
from gpu_attribution.dashboard.job_page import standalone_page
from gpu_attribution.engine import InputError
from gpu_attribution.engine.conclude.symptoms import explain
from gpu_attribution.engine.model.diagnosis import to_json
from gpu_attribution.engine.text import hostlist
from gpu_attribution.engine.text.reading import decode
from gpu_attribution.engine.text.wording import terminal_safe
from helpers.builders import printouts, speed_logs
from helpers.builders.dump_jobs import data_parallel, three_dimensional
from helpers.builders.mutation import chances, fuzzing, mutate, mutate_file, mutate_value
from helpers.support import CASES, DAY, OFF_THE_BUS, ROOT, job, kernel, progress, read, ruleset, timeouts

pytestmark = pytest.mark.slow

PREFIXES = [
    *("", "", "12: ", "[rank3]: ", "[1,3]<stderr>:", "[default1]:", "gpu-2: ", "(Worker pid=77) ", "[pod/a-0/main] "),
    *(
        f"[{DAY} 12:00:00,123] ",
        f"{DAY}T12:00:00.5+01:00 gpu-2 kernel: ",
        "Mar  4 12:00:00 gpu-2 kernel: [ 12.000001] ",
    ),
    *("E0304 12:00:00.123456 41 a.py:1] ", "[Wed Mar  4 12:00:00 2026] ", "1772625600.25 ", "03/04/2026 12:00:00 "),
    *("gpu-2:500:509 [0] ", "<3>1 2026-03-04T12:00:00Z gpu-2 kernel - - ", f"[{DAY}T12:00:00.000] "),
]
TOPOLOGIES = [
    "BlockName=r1 Nodes=gpu-[1-2]\nBlockName=r2 Nodes=gpu-[3-4]\nBlockSizes=2\n",
    "- topology: a\n  cluster_default: true\n  block:\n    blocks:\n    - block: r1\n      nodes: gpu-[1-4]\n",
    "node,domain\ngpu-[1-2],r1\ngpu-3,r2\n",
    "NAME    STATUS   AGE   GPU.CLIQUE\ngpu-1   Ready    9d    a.1\ngpu-2   Ready    9d    a.1\n",
    '{"nvlink_domains": {"r1": "gpu-[1-5]"}, "scheduler": "slurm", "as_of": "2026-03-04T12:00:00Z", "segment": 2, '
    '"states": [{"nodes": "gpu-5", "state": "idle", "reason": "a", "partitions": ["b"]}], "suspects": ["gpu-1"], '
    '"jobs": [{"id": "7", "nodes": "gpu-3", "cost": 2, "name": "c"}]}',
]
OUTAGES = [
    "node,start,end,reason\ngpu-[1-2],2026-03-04 10:00,2026-03-04T12:00:00+01:00,ECC\ngpu-3,1772625600,,\n",
    "Host;From;To\ngpu-1;14/03/2026 10:00 PM;15 Mar 2026\ngpu-2;46085,5;46086\nTotal;;\n",
    '[{"node_id": "a", "event_time": 3.5, "event_type": "fault_start", "fault_type": {"Class": "GPU"}},'
    '{"node_id": "a", "event_time": 4, "event_type": "fault_end"}]',
]
SACCT = (
    "JobID|JobIDRaw|Cluster|JobName|User|UID|State|ExitCode|Submit|Start|End|NodeList|AllocTRES|WorkDir|SubmitLine|SegmentSize\n"
    "7_1|8|lab|a|u|1000|FAILED|1:0|1772625000|1772625600|1772629200|gpu-[1-2]|gres/gpu=16|/w|sbatch --segment=2 -o %4j-%x.out a.sh|2\n"
    "7_1.batch|8.batch|lab|batch||1000|FAILED|1:0|1772625000|1772625600|1772629200|gpu-1||||\n"
    "7_1.0|8.0|lab|py||1000|CANCELLED by 0|0:9|1772625000|1772625600|1772629200|gpu-[1-2]|||srun -o %J.%2t.out py|\n"
)
FAULT = {"job.toml": job(), "syslog": kernel("12:00:00", "gpu-2", OFF_THE_BUS)}


def as_bytes(content):
    content = "\n".join(content) if isinstance(content, list) else content
    return content.encode() if isinstance(content, str) else content


def shown(analyse):
    """In every way that a person may ask for."""
    with suppress(InputError):
        found = analyse()
        events = explain(found.timeline)
        json.loads(to_json(vars(found.diagnosis) | {"events": events}), parse_constant=pytest.fail)
        report = JobReport(found.diagnosis, ruleset().causes)
        lines = render_report(report, 100) + render_events(events, 100)
        assert all(terminal_safe(text) == text for line in lines for text, _ in line)
        standalone_page(report)


def diagnosed(files):
    items = [EvidenceItem(Header(source=name), InMemory(as_bytes(content))) for name, content in files.items()]
    shown(partial(analyse_evidence, EvidenceSet(JobFile(), items), ruleset()))


def with_one_mutated(files, chance, among=None):
    name = chance.choice(sorted(among or files))
    diagnosed(files | {name: mutate_file(as_bytes(files[name]), chance)})


def cases(chance, _):
    with_one_mutated(read(chance.choice(CASES) / "input"), chance)


def job_records(chance, _):
    files = read(chance.choice([case for case in CASES if (case / "input" / "sacct.txt").exists()]) / "input")
    with_one_mutated(files, chance, {"sacct.txt", "job.toml"} & set(files))


def signatures_and_prefixes(chance, _):
    def line():
        example = chance.choice(chance.choice(ruleset().signatures).matches)
        prefix = chance.choice(PREFIXES)
        return mutate(as_bytes([prefix + each for each in example.split("\n")]), chance)

    logs = {name: b"\n".join(line() for _ in range(chance.randint(1, 6))) for name in ("out", "gpu-2/syslog")}
    diagnosed(logs | chance.choice([{}, {"job.toml": job(chance.choice(["FAILED", "TIMEOUT", "COMPLETED"]))}]))


@cache
def worlds():
    return data_parallel(4, 6, cpu_stops={2: 3}).run(), three_dimensional(2, 1, 2, 2, cpu_stops={1: 5}).run()


def dumps(chance, _):
    world, save = chance.choice(worlds()), chance.choice([json.dumps, partial(pickle.dumps, protocol=2), pickle.dumps])
    values = [world.dump(rank) for rank in range(4)]
    rank, by_value = chance.randrange(4), chance.random() < 0.7
    values[rank] = mutate_value(values[rank], chance) if by_value else values[rank]
    files = {f"trace_{index}": as_bytes(save(each)) for index, each in enumerate(values)}
    files[f"trace_{rank}"] = files[f"trace_{rank}"] if by_value else mutate(files[f"trace_{rank}"], chance)
    diagnosed(files | {"out": timeouts([0])})


def tool_printouts(chance, _):
    outputs = [
        printouts.query({}, printouts.BRAKE),
        printouts.nvlink([26.562] * 4, [26.562, None, 26.562, 26.562]),
        printouts.topology(),
        printouts.ibstat(printouts.port(), printouts.port(100), printouts.port(0)),
        printouts.turbostat(deep=90),
        printouts.perf_report((40, "python", "native_queued_spin_lock_slowpath"), (9, "python", "memcpy")),
        speed_logs.nccl_test(["gpu-1", "gpu-2"], 90),
        speed_logs.nccl_start(network="Socket"),
        speed_logs.megatron([1] * 30 + [3] * 30),
    ]
    output = [*printouts.script_header("gpu-1"), *chance.choice(outputs)]
    files = {"gpu-1/capture": output, "gpu-2/capture": output[5:], "out": progress()}
    with_one_mutated(files | {"job.toml": job(chance.choice(["FAILED", "COMPLETED"]))}, chance, ["gpu-1/capture"])


def topologies(chance, _):
    with_one_mutated(FAULT | {"racks": chance.choice(TOPOLOGIES)}, chance, ["racks"])


def metrics(chance, _):
    metric = chance.choice(ruleset().metrics)
    labels = {"__name__": metric.names[0], "Hostname": "gpu-2", "gpu": "1", "pci_bus_id": "00000000:3B:00.0"}
    labels |= {"device": "mlx5_1", "port": "1", "err_code": "79", "hpc_job": "77"}
    values = [[1772625540 + 30 * step, value] for step, value in enumerate((*metric.matches, "1 1")[0].split())]
    answer = {"status": "success", "data": {"resultType": "matrix", "result": [{"metric": labels, "values": values}]}}
    with_one_mutated({"job.toml": job(), "metrics": json.dumps(answer), "out": timeouts([0])}, chance, ["metrics"])


def journals(chance, _):
    entry = {"__REALTIME_TIMESTAMP": "1772625600000000", "_HOSTNAME": "gpu-2", "_PID": "1", "MESSAGE": OFF_THE_BUS}
    record = chance.choice([entry, {"log": OFF_THE_BUS, "time": f"{DAY}T12:00:00.1Z"}])
    lines = [json.dumps(each, indent=chance.choice([None, 2])) for each in (record, mutate_value(record, chance))]
    with_one_mutated({"journal": lines}, chance)


def archives(chance, folder):
    log, content = as_bytes(FAULT["syslog"]), io.BytesIO()
    if chance.random() < 0.5:
        with zipfile.ZipFile(content, "w", chance.choice([0, 8, 12, 14])) as archive:
            archive.writestr(zipfile.ZipInfo("gpu-2/sysl\xf6g"), log, archive.compression)
        data = bytearray(content.getvalue())
    else:
        member = tarfile.TarInfo("gpu-2/" + "a" * chance.choice([1, 200]))
        member.size = len(log)
        sparse = {"GNU.sparse.map": f"9,{len(log)}", "GNU.sparse.size": "999"}
        member.pax_headers = chance.choice([{}, sparse, {"size": chance.choice(["-512", "-1", "9" * 30, "x"])}])
        data = bytearray(member.tobuf(chance.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])) + log + bytes(2048))
        data = bytearray(chance.choice([bytes, bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress])(data))
    for _ in range(chance.randint(1, 4)):
        data[chance.randrange(min(len(data), 700))] = chance.choice([0, 255, 45, 57, chance.randrange(256)])
    (folder / "logs.zip").write_bytes(data)
    shown(partial(analyse_files, [folder / "logs.zip"], ruleset()))


def hostlists(chance, _):
    text = decode(mutate(chance.choice([b"gpu-[01-04,7],login", b"r[1-2]n[8-11].dc a1"]), chance))
    with suppress(InputError):
        names = hostlist.expand(text)
        assert names and set(hostlist.expand(hostlist.fold(names))) == set(names)


def slurm_answers(chance, _):
    script = decode(mutate(b"#!/bin/sh\n#SBATCH --output='%A_%3a.out' --segment 4\nsrun py\n", chance))
    answer = b"JobId=8 JobName=a\n   JobState=FAILED\n   StdOut=/w/%5j.out\ngpu-1|batch|idle+drain|ECC\n"
    commands = SimpleNamespace(run_once=lambda *_: decode(mutate(answer, chance)))
    remembered = Controller(commands).jobs(["8"], None).get("8", {})
    node_states(commands)
    for found in jobs_in(parse_sacct("sacct", decode(mutate(SACCT.encode(), chance)))[0]):
        for run in found.runs:
            as_attempt(found, run)
            output_paths.output_templates(run, chance.choice([remembered, {}]), script)
            output_paths.segment(run.row, script)


def cabling(chance, folder):
    recorded = [path.read_bytes() for path in sorted((ROOT / "tests" / "recorded" / "ibnetdiscover").iterdir())]
    table = b"node,port,switch,switch_port,ip\ngpu-1,mlx5_0:1,leaf-1,7,10.0.0.1\n"
    path = folder / f"cables-{chance.getrandbits(64)}"
    path.write_bytes(mutate(chance.choice([*recorded, table]), chance))
    with suppress(InputError):
        cables = read_cables(path)
        Cabling(cables, [cable.node for cable in cables])
    path.unlink()


def outages(chance, _):
    stated = ImportOptions(zone=UTC, day_zero=1_772_625_600)
    with suppress(InputError):
        events, opens = read_events(mutate_file(chance.choice(OUTAGES).encode(), chance), stated)
        watched_periods(events, opens, stated, {})


WHOLE = (cases, job_records, signatures_and_prefixes, dumps, tool_printouts, topologies, metrics, journals, archives)
PARSERS = (hostlists, slurm_answers, cabling, outages)


@pytest.mark.parametrize("target", [*WHOLE, *PARSERS])
@fuzzing(examples=60)
@given(chance=chances)
def test_damaged_input_is_diagnosed_or_refused(target, chance, tmp_path):
    target(chance, tmp_path)
