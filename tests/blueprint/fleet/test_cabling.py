"""The recorded output is that of ibnetdiscover 44.0 on a fabric simulated by ibsim."""

import pytest

from gpu_attribution.blueprint.fleet.suspects.cabling import Cabling, read_cables
from gpu_attribution.engine import InputError
from helpers.support import ROOT

RECORDED = ROOT / "tests" / "recorded" / "ibnetdiscover"
NODES = ["GPU-1", "gpu-2", "gpu-3"]


def cables(tmp_path, content):
    (tmp_path / "cables").write_bytes(content if isinstance(content, bytes) else content.encode())
    return sorted(each[:4] for each in Cabling(read_cables(tmp_path / "cables"), NODES).cables)


@pytest.mark.parametrize("name", ["topology.txt", "ports.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_both_forms_of_ibnetdiscover(tmp_path, name, encoding):
    assert cables(tmp_path, (RECORDED / name).read_text().replace("\n", "\r\n").encode(encoding)) == [
        ("GPU-1", "mlx5_0", "leaf-01", "1"),
        ("GPU-1", "mlx5_1", "Quantum-2 A", "1"),
        ("gpu-2", "mlx5_0", "leaf-01", "2"),
        ("gpu-2", "mlx5_1", "Quantum-2 B", "5"),
        ("gpu-3", "HCA-1:2", "leaf-01", "3"),
    ]


def test_switches_that_share_a_name_go_by_their_guids(tmp_path):
    text = (RECORDED / "topology.txt").read_text().replace("Quantum-2 B", "Quantum-2 A")
    assert {each[2] for each in cables(tmp_path, text)} == {"leaf-01", "S-0000000000200001", "S-0000000000200002"}


def test_a_gid_names_its_port():
    cabling = Cabling(read_cables(RECORDED / "topology.txt"), NODES)
    assert cabling.with_gid("fe80::10:a")[:2] == ("gpu-2", "mlx5_1")
    assert [cabling.with_gid(gid) for gid in ("::ffff:10.0.0.2", "nonsense:", None)] == [None] * 3
    assert (cabling.at("gpu-2", None), cabling.at("gpu-3", None).switch_port) == (None, "3")


@pytest.mark.parametrize(
    "text",
    [
        "node,port,switch,switch_port\ngpu-2,mlx5_0:1,leaf,7",
        '\ufeffsep=;\r\nSwitch;Switch Port;Host;HCA\r\n"leaf"; 7 ;gpu-2.example.org;mlx5_0\r\n;;;\r\n',
        "Fabric; hall 2\nExported 2026-03-04,,\n\nNode name,Port,Switch,Switch port\ngpu-2,mlx5_0,leaf,7\nTotal,1,,\n",
        '"sep=|"\nnode|port|switch|switch_port\n---|---|---|---\ngpu-2|mlx5_0|leaf|7\nchecked by the installer\n',
        "# from the installer\nnode\tport\tswitch\tswitch_port\tlength\ngpu-2\tmlx5_0\tleaf\t7\t3m\nlogin\t\tleaf\t8\n",
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    assert cables(tmp_path, text) == [("gpu-2", "mlx5_0", "leaf", "7")]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "lists no cable"),
        ('Switch\t8 "S-01"\t\t# "spine"', "lists no cable"),
        ("gpu-2,mlx5_0,leaf,7", "neither the output of ibnetdiscover, nor CSV"),
        (bytes(range(256)), "cannot read the cabling"),
        ("node,switch\n\ngpu-2,leaf\ngpu-3,", "line 4 should name a node, and a switch"),
    ],
)
def test_what_is_wrong_with_a_file_is_reported(tmp_path, content, problem):
    with pytest.raises(InputError, match=problem):
        cables(tmp_path, content)
