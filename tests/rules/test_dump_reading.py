import gzip
import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_attribution.engine.model.events import Source
from gpu_attribution.rules.parsers.dumps.plain_pickle import load_plain
from gpu_attribution.rules.parsers.dumps.reader import is_dump, rank_in, read_dump
from helpers.builders.dump_jobs import data_parallel
from helpers.support import diagnose, verdict, write

WORLD = data_parallel(4, cpu_stops={2: 9}).run()
HANG = ("app.hang", [], [2], [])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64) | st.floats(allow_nan=False) | st.text(max_size=300),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=8), inner, max_size=4),
)


def errors(diagnosis):
    return {entry.source: entry.error for entry in diagnosis.coverage if entry.error}


@pytest.mark.slow
@given(PLAIN, st.integers(2, 5))
def test_plain_values_load_as_they_were_saved(value, protocol):
    assert load_plain(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("inside_a_dump", [True, False])
def test_a_pickle_that_would_call_something_is_refused_and_calls_nothing(tmp_path, protocol, inside_a_dump):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    data = pickle.dumps(WORLD.dump(0) | {"more": MakesAFile()} if inside_a_dump else MakesAFile(), protocol)
    diagnosis = diagnose(WORLD.files() | {"traces/rank_0": data})
    assert not (tmp_path / "made").exists()
    assert verdict(diagnosis) == HANG
    if protocol >= 2:  # the older ones are text, and are read as a log
        assert "refused" in errors(diagnosis)["traces/rank_0"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"Nr\xff\xff\xff\x7f" + b"N" * 9 + b".", "more than plain values"),  # room for two billion values
        (b"\x8e" + b"\xff" * 7 + b"\x0f" + b"N" * 9 + b".", "more than plain values"),
        (b"X\xff\xff\xff\x7fab.", "cut short"),
        (b"\x82\x01.", "import or call"),
        (b"h\x07.", "damaged"),
    ],
)
def test_a_pickle_that_would_exhaust_the_process_is_refused(body, reason):
    with pytest.raises(ValueError, match=reason):
        load_plain(b"\x80\x02" + body)


def test_nested_tuples_are_never_built():
    assert load_plain(b"\x80\x02}N" + b"\x85" * 10**6 + b"Ns.") == {None: None}
    assert load_plain(b"\x80\x02}N" + b"q\x00h\x00\x86" * 99 + b"Ns.") == {None: None}


@given(st.data())
def test_a_damaged_dump_is_read_or_refused_with_a_reason(data):
    values = json.loads(json.dumps(WORLD.dump(1)))
    table = data.draw(
        st.sampled_from([values, values["entries"][-1], values["pg_config"]["0"], values["pg_status"]["1"]])
    )
    table[data.draw(st.sampled_from(sorted(table)))] = data.draw(PLAIN)
    saved = bytearray(pickle.dumps(values, 2))
    if data.draw(st.booleans()):
        saved[data.draw(st.integers(80, len(saved) - 1) if len(saved) > 81 else st.just(3))] = data.draw(
            st.integers(0, 255)
        )
    diagnosis = diagnose(WORLD.files() | {"traces/rank_1": bytes(saved)})
    assert diagnosis.responsible_nodes == ()
    assert all(errors(diagnosis).values())


@pytest.mark.parametrize("as_json", [False, True])
def test_a_dump_that_was_cut_short_counts_as_missing(as_json):
    files = WORLD.files(as_json=as_json)
    diagnosis = diagnose(files | {"traces/rank_1": files["traces/rank_1"][:-300]})
    assert (verdict(diagnosis), "cut short" in errors(diagnosis)["traces/rank_1"]) == (HANG, True)


@pytest.mark.parametrize(
    "save",
    [
        lambda values: gzip.compress(pickle.dumps(values)),
        lambda values: json.dumps(values, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda values: json.dumps(values, sort_keys=True).encode("utf-16"),
    ],
)
def test_dumps_are_read_however_they_were_saved(save):
    assert verdict(diagnose({f"trace_{rank}.json": save(WORLD.dump(rank)) for rank in range(4)})) == HANG


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("run7/_dump_12", 12),
        ("nccl_trace_rank_3.pkl.gz", 3),
        ("rank3_node7_4711.json", 3),
        ("job4711_local_rank_1_rank_9", 9),
        ("rank_5/trace.pickle", 5),
        ("run7/trace.json", None),
    ],
)
def test_the_rank_is_taken_from_the_name(name, rank):
    assert rank_in(name) == rank


def test_a_dump_without_a_rank_says_how_to_name_it():
    with pytest.raises(ValueError, match="end the file's name with the rank"):
        read_dump(pickle.dumps(WORLD.dump(0)), Source(name="trace", log="trace"), {})


@pytest.mark.parametrize(
    "head", [b'{"version": "1", "msg": "started"}\n', b"pg_config is missing\n", pickle.dumps({"a": 1})]
)
def test_other_files_are_no_dumps(head):
    assert not is_dump(head)


def test_the_parts_of_a_finished_batch_of_transfers_are_not_waits():
    def entry(name, number, state):
        common = {"pg_id": 0, "process_group": ["0", ""], "collective_seq_id": 0, "is_p2p": True}
        return common | {
            "profiling_name": f"nccl:{name}",
            "p2p_seq_id": number,
            "state": state,
            "retired": state == "completed",
        }

    entries = [
        entry("send 0->1", 1, "scheduled"),
        entry("recv 0<-1", 1, "scheduled"),
        entry("coalesced", 1, "completed"),
    ]
    entries += [entry("recv 0<-2", 2, "scheduled"), entry("coalesced", 2, "scheduled")]
    dump = read_dump(json.dumps({"entries": entries}).encode(), Source(name="rank_0", log=""), {})
    assert [(call.operation.name, call.peer) for call in dump.waits] == [("recv", 2)]


def test_torch_is_not_imported(tmp_path):
    write(tmp_path / "job", WORLD.files())
    write(tmp_path, {"torch.py": "raise SystemExit('imported')"})
    code = "from gpu_attribution.blueprint import diagnose; print(diagnose('job').responsible_ranks)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"(2,)\n"
