"""From series to events: what counts as a change, which device it belongs to, and what is not a series at all."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_attribution.blueprint.collectors.prometheus.collector import downsample
from gpu_attribution.engine import Observation, Workload
from gpu_attribution.engine.extract.logs import Extractor
from gpu_attribution.engine.model.inputs import Scope
from gpu_attribution.engine.model.series import is_series, to_series
from helpers.servers.prometheus import gpu, response, seconds, series, xid_gauge
from helpers.support import ruleset

ECC, XID, TEMP = "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "DCGM_FI_DEV_XID_ERRORS", "DCGM_FI_DEV_GPU_TEMP"
GPU = gpu("gpu-2")
NOON = seconds("12:00:00")


def extract(*contents, node=None):
    observations = [
        Observation(source=f"{index}.json", stream=io.BytesIO(content.encode()), kind="series", node=node)
        for index, content in enumerate(contents)
    ]
    return Extractor(ruleset(), Scope(workload=Workload(nodes=("gpu-1", "gpu-2")))).extract(observations)


def events(*all_series, **options):
    return extract(response(all_series), **options).events


def counter(values, labels=GPU, name=ECC):
    return {"metric": {"__name__": name, **labels}, "values": [[NOON + 30 * i, str(v)] for i, v in enumerate(values)]}


def test_a_change_lies_between_its_samples_less_the_exporters_delay():
    [event] = events(series(ECC, GPU, {"10:00:00": 0, "12:00:00": 2}))
    assert (event.first.time, event.first.earliest, event.first.latest) == (None, NOON - 60, NOON)
    assert event.first.text == (
        f"{ECC} went from 0 to 2 between 2026-03-04T11:59:30Z and 2026-03-04T12:00:00Z "
        '{Hostname="gpu-2", UUID="GPU-gpu-2-0", gpu="0", pci_bus_id="00000000:3B:00.0"}'
    )


@pytest.mark.parametrize(
    ("values", "rises"),
    [
        ([7, 7, 7], []),
        ([7, 0, 0], []),
        ([7, 2, 2], []),
        ([7, 0, 0, 1], ["1"]),
        ([7, 0, 0, 7], []),
        ([7, 0, 9], ["2"]),
        ([700, *[0] * 40, 700], []),
        ([1, *[0] * 40, 1], ["1"]),
        ([7, 900, 7, 7], []),
        ([0, 1, 0], ["1"]),
        ([7, "NaN", 7], []),
        ([7, "NaN", "+Inf", -1, 8], ["1"]),
        (["NaN", 7], []),
        *(([0, blank, 0], []) for blank in (0x7FFFFFF2, 0x7FFFFFFFFFFFFFF2, 2.0**47 + 2)),
    ],
)
def test_only_a_true_rise_of_a_counter_is_an_event(values, rises):
    assert [event.fields["rise"] for event in events(counter(values))] == rises


@pytest.mark.parametrize("label", ["pod", "exported_pod", "hpc_job"])
@pytest.mark.parametrize("repeated_until", ["11:59:30", "12:04:30"])
@pytest.mark.parametrize(("then", "moves"), [(3, 0), (4, 1)])
def test_a_new_label_neither_fakes_nor_hides_a_change(label, repeated_until, then, moves):
    old = series(ECC, {**GPU, label: "77"}, {"10:00:00": 3}, until=repeated_until)
    new = series(ECC, GPU, {"12:00:00": then})
    assert len(extract(response([new]), response([old])).events) == moves


def test_two_scrapers_see_one_change():
    one = series(ECC, {**GPU, "job": "a"}, {"10:00:00": 3, "12:00:00": 4})
    other = series(ECC, {**GPU, "job": "b"}, {"10:00:07": 3, "12:00:20": 4})
    assert [(event.count, event.fields["rise"]) for event in events(one, other, one)] == [(1, "1")]


def test_series_side_by_side_are_not_compared():
    assert not events(*(series(ECC, {**GPU, "link": str(n)}, {f"10:00:0{n}": 100 * n}) for n in range(3)))


def test_a_gpu_that_takes_anothers_index_does_not_take_its_count():
    assert not events(
        series(ECC, gpu("gpu-2", 0), {"10:00:00": 0}, until="11:59:30"),
        series(ECC, {**gpu("gpu-2", 1), "gpu": "0"}, {"12:00:00": 5}),
    )


@pytest.mark.parametrize("name", [XID, "DCGM_FI_DEV_XID_ERROR"])
def test_each_code_of_the_xid_gauge_is_a_series_of_its_own(name):
    found = events(*xid_gauge(GPU, {"10:00:00": 31, "12:00:00": 79}, name))
    assert [(event.name, event.cause) for event in found] == [("xid-gauge-79", "gpu.off_bus")]


def test_an_old_code_that_lingers_beside_a_new_one_is_not_new():
    old = series(XID, {**GPU, "err_code": "48"}, {"10:00:00": 48})
    new = series(XID, {**GPU, "err_code": "31"}, {"12:00:00": 31})
    assert [(event.name, event.first.earliest) for event in events(old, new)] == [("xid-gauge-31", NOON - 60)]


@pytest.mark.parametrize(
    ("heartbeat", "is_new"),
    [
        (series(TEMP, GPU, {"10:00:00": 60}), True),
        (series("DCGM_FI_DEV_GPU_TEMP_CELSIUS", GPU, {"10:00:00": 60}), True),
        (series(TEMP, GPU, {"12:00:00": 60}), False),
        (series(TEMP, GPU, {"11:59:30": 60}), False),
        (series(TEMP, GPU, {"10:00:00": 60, "11:00:00": None, "12:00:00": 60}), False),
        (series(TEMP, gpu("gpu-2", 1), {"10:00:00": 60}), False),
    ],
)
def test_an_xid_series_that_appears_is_new_only_if_the_exporter_was_up(heartbeat, is_new):
    found = extract(response([series(XID, GPU, {"12:00:00": 79})]), response([heartbeat])).events
    assert [event.name for event in found] == ["xid-gauge-79"] * is_new


def test_an_upgrade_that_renames_the_gauge_and_its_label_is_no_xid():
    renamed = {"hostname" if label == "Hostname" else label: value for label, value in GPU.items()}
    assert not events(
        series(XID, GPU, {"10:00:00": 79}, until="11:59:30"),
        series("DCGM_FI_DEV_XID_ERROR", renamed, {"12:00:00": 79}),
        series(TEMP, GPU, {"10:00:00": 60}),
    )


@pytest.mark.parametrize(
    ("labels", "node"),
    [
        ({"hostname": "GPU-2"}, "gpu-2"),
        ({"instance": "gpu-2.cluster.example:9400"}, "gpu-2"),
        ({"Hostname": "dcgm-exporter-x7k2p", "node": "gpu-2"}, "gpu-2"),
        ({"Hostname": "gpu-9", "instance": "gpu-1:9091"}, "gpu-9"),
        ({"instance": "[2001:db8::7]:9400"}, "2001:db8::7"),
        ({"instance": "localhost:9400"}, None),
    ],
)
def test_labels_name_the_node(labels, node):
    assert [event.node for event in events(counter([0, 1], labels))] == [node]


def test_the_observations_node_outranks_labels():
    assert [event.node for event in events(counter([0, 1]), node="gpu-1")] == ["gpu-1"]


@pytest.mark.parametrize(
    "content",
    [
        "",
        "<html>",
        "7",
        "[" * 100_000,
        response([counter([0, 1])])[:-20],
        '{"status": "error", "error": "too many samples"}',
        '{"data": {"resultType": "scalar", "result": [1, "2"]}}',
        '[{"metric": {"__name__": 3}, "values": []}]',
        '[{"metric": {"gpu": "0"}, "values": []}]',
        '[{"metric": {"__name__": "a"}, "values": [[1772625600000, "1"]]}]',
        '[{"metric": {"__name__": "a"}, "values": [[NaN, "1"]]}]',
        '[{"metric": {"__name__": "a"}, "values": [[1772625600, null]]}]',
        '[{"metric": {"__name__": "a"}, "values": [[1%s, "1"]]}]' % ("0" * 400),
    ],
    ids=lambda content: content[:50],
)
def test_what_is_malformed_is_an_error_of_its_source(content):
    found = extract(content)
    assert found.sources[0].error
    assert not found.events


def test_valid_series_are_read_beside_a_bad_one_in_a_bare_result():
    found = extract(json.dumps([None, counter([0, 1])]))
    assert (len(found.events), found.sources[0].error) == (1, "1 result of 2 not read: no `metric` holds the labels")


@given(
    st.sampled_from(sorted({name for metric in ruleset().metrics for name in metric.names})),
    st.dictionaries(st.sampled_from([*GPU, "device", "hpc_job"]), st.text(st.characters(), max_size=8)),
    st.lists(st.floats() | st.integers(0, 200) | st.floats(NOON, NOON + 200), max_size=8),
)
def test_any_values_and_labels_give_printable_events(name, labels, values):
    for event in events(counter(values, labels, name)):
        assert "\n" not in event.summary + (event.node or "")
        assert (event.first.earliest or 0) <= event.first.latest


@given(
    st.sampled_from([ECC, XID, "DCGM_FI_DEV_CLOCKS_EVENT_REASONS"]),
    st.lists(st.tuples(st.sampled_from([0, 31, 64, 79]), st.integers(1, 30)), min_size=1, max_size=6),
)
def test_thinning_changes_no_event(name, runs):
    whole = counter([value for value, length in runs for _ in range(length)], name=name)
    [thinned] = downsample([to_series(whole)], ())
    assert len(thinned.samples) <= 4 * len(runs) + 1
    few, many = events({**whole, "values": thinned.samples}), events(whole)
    assert [(e.name, e.first, e.last) for e in few] == [(e.name, e.first, e.last) for e in many]


def test_a_thinned_climb_is_still_one_episode_with_the_same_start():
    whole = counter([0, 0, *range(2000)])
    [thinned] = downsample([to_series(whole)], ())
    assert len(thinned.samples) < 300
    [few], [many] = events({**whole, "values": thinned.samples}), events(whole)
    assert (few.first, few.last, few.summary) == (many.first, many.last, many.summary)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (response([counter([0, 1])]), True),
        (response([]), True),
        (json.dumps([counter([0, 1])], indent=2), True),
        ('{"status":"success","data":{"resultType":"streams","result":[{"stream":{}}]}}', False),
        ('{"MESSAGE": "a line of a journal"}', False),
        ("INFO the server said " + response([]), False),
    ],
)
def test_a_saved_answer_is_recognised_by_its_start(head, expected):
    assert is_series(head.encode()) is expected
