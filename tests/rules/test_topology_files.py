"""The forms that NVLink domains come in. The samples from `scontrol` are as Slurm 25.11.7 printed them."""

import pytest

from gpu_attribution.blueprint.schedulers.slurm.commands import read_state
from gpu_attribution.rules.parsers.topology import state_file
from gpu_attribution.rules.parsers.topology.formats import READER, parse_topology
from helpers.builders.rack_fleets import busy_fleet

SHOWN = """\
BlockName=rack1 BlockIndex=0 Nodes=n[1-2] BlockSize=2
BlockName=rack2 BlockIndex=1 Nodes=n[3-4] BlockSize=2
AggregatedBlock=rack[1-2] BlockIndex=2 Nodes=n[1-4] BlockSize=4
"""
YAML = """\
---
- topology: fabric
  cluster_default: true
  tree:
    switches:
      - switch: s1
        nodes: n[1-4]
- topology: nvl
  block:
    block_sizes: [2]
    blocks:
      - block: rack1
        nodes: n[1-2]
      - block: rack2
        nodes: n[3-4]
      - block: empty
- topology: coarse
  block:
    blocks:
      - block: hall
        nodes: n[1-4]
"""
FORMS = {
    "scontrol": SHOWN,
    "with its prompt": f"ops@login:~$ scontrol show topology\n{SHOWN}",
    "conf": "# racks\n\nblocksizes=2\nBlockName=rack2 \\\n  Nodes=n3,n4  # new\nblockname=rack1 nodes=n[1-2]\nBlockName=x\n",
    "yaml": YAML,
    "csv": "node,domain\nn1,rack1\nn2,rack1\nn3,rack2\nn4,rack2\nlogin,\n",
    "spreadsheet": '"Rack";"Node name"\r\nrack1; n[1-2]\r\nrack2;"n3,n4"\r\n;\r\n',
    "title rows": "Racks, hall 2,\nExported 2026-03-04 12:00:00,\n,\nnode,domain\nn[1-2],rack1\nn[3-4],rack2\nTotal,4\n",
    "sep line": "sep=;\r\nnode;domain\r\nn[1-2];rack1\r\nn[3-4];rack2\r\nExported by the installer;\r\n",
    "dated title": "Saved 2026-03-04 12:00:00\nHost\tRack ID\nn[1-2]\track1\nn[3-4]\track2\n",
    "inventory": "Slot,Node,Serial,NVLink domain\n1,n[1-2],165,rack1\n2,n[3-4],166,rack2\n",
    "kubectl": "NAME   STATUS     ROLES    AGE   VERSION   GPU.CLIQUE\ncpu    Ready      <none>   9d    v1.34.3   \n"
    + "".join(f"n{n}     Ready      <none>   9d    v1.34.3   rack{(n + 1) // 2}\n" for n in range(1, 5)),
    "state": '{"nvlink_domains": {"rack2": ["n3", "n4"], "rack1": "n[1-2]"}}',
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_gives_the_same_domains(form, encoding):
    assert READER.recognises(FORMS[form].encode(encoding))
    assert list(parse_topology(FORMS[form]).domains.items()) == [("rack1", ("n1", "n2")), ("rack2", ("n3", "n4"))]


@pytest.mark.parametrize(
    "text",
    [
        f"{SHOWN}Traceback (most recent call last):\n",
        "SwitchName=s1 Level=0 LinkSpeed=1 Nodes=n[1-4]\n",
        "node,rack,start,end\nn1,rack1,1,2\n",
        "starting\nnode,domain\nn1,rack1\nKeyError: 'labels'\n",
        "KeyError: 'labels'\nnode,domain\nn1,rack1\n",
        "node,domain\nn1,rack1\n" + "step 1 loss 2.0\n" * 1000,
        "starting\nnode,domain\nn1,rack1\n" + "step 1, loss 2.0\n" * 1000,
        '{"level": "info"}\n',
        "",
    ],
)
def test_a_log_or_another_table_is_not_taken_for_a_topology(text):
    assert not READER.recognises(text.encode())


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("BlockName=a Nodes=n[1-2]\nBlockName=b Nodes=n2\n", "n2 is in two domains, a and b"),
        ("BlockName=a Nodes=n[1-\n", "is not a node name or a hostlist"),
        ("- topology: a\n  block: [", "not valid YAML"),
        ("- topology: a\n  block: 7\n", "not laid out as"),
        ('{"nvlink_domains": {"a": "n1"}, "states": [{"nodes": "n1", "state": "fine"}]}', "states.0.state"),
        ('{"nvlink_domains": {"a": "n1"}, "jobs": [{"id": 1, "nodes": "n1", "cost": NaN}]}', "jobs.0.cost"),
        ('{"nvlink_domains": {"a": ', "not valid JSON"),
        ("Racks\nnode,domain\nn1,a\nn[2-,a\n", "line 4: 'n.2-' is not a node name"),
        ("hello", "not a list of NVLink domains"),
    ],
)
def test_a_broken_file_says_what_is_wrong(text, problem):
    with pytest.raises(ValueError, match=problem):
        parse_topology(text)


def test_a_saved_state_comes_back_whole():
    fleet = busy_fleet(3, racks=12)
    assert parse_topology(state_file.dump(fleet)) == fleet


def test_a_short_name_finds_its_node_only_if_it_is_unique():
    topology = parse_topology("node,domain\nGPU1.a.example,a\ngpu2.a.example,a\ngpu2.b.example,b\n")
    assert [topology.domain_of(node) for node in ("gpu1", "gpu2", "gpu2.b.example")] == ["a", None, "b"]


@pytest.mark.parametrize(
    ("text", "state", "reason"),
    [
        ("idle", "idle", None),
        ("idle+cloud", "idle", None),
        ("mixed+planned", "allocated", None),
        ("idle+completing", "allocated", None),
        ("idle+planned", "reserved", "planned"),
        ("allocated+reserved", "reserved", "reserved"),
        ("idle+blocked", "reserved", "blocked"),
        ("allocated+drain", "drained", "drain"),
        ("idle+not_responding", "down", "not responding"),
        ("unknown", "unknown", None),
    ],
)
def test_slurms_node_states(text, state, reason):
    found = read_state(text, "none")
    assert (found.state, found.reason) == (state, reason)
