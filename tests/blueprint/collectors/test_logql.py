import json
import re
from pathlib import PurePosixPath

import pytest
from pydantic import ValidationError

from gpu_attribution.blueprint.collectors.loki.client import LokiEntry
from gpu_attribution.blueprint.collectors.loki.lines import EntryMessage, JobLineDater, format_as_syslog, unwrap
from gpu_attribution.blueprint.collectors.loki.log_builder import LogBuilder
from gpu_attribution.blueprint.collectors.loki.queries import JobQueries
from gpu_attribution.blueprint.core import logql
from gpu_attribution.blueprint.core.connectors import Attempt
from gpu_attribution.blueprint.core.settings.loki import LokiOutputSettings, LokiSettings, LokiStream
from gpu_attribution.blueprint.evidence.spool import Spool
from gpu_attribution.engine import Workload
from gpu_attribution.engine.model.hosts import Hosts

URL = "http://loki.invalid"
JOB = {"name": "job", "kind": "job", "job_label": "job_id"}
NOON = 1_772_625_600 * 10**9


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"job_label": []}, "needs `job_label`"),
        ({"kind": "node"}, "needs `node_label`"),
        ({"kind": "node", "node_label": "host"}, "`job_label` applies only"),
        ({"kind": "slurmctld", "job_label": []}, "needs a matcher on an indexed label"),
        ({"job_label": 'a="1"'}, "a label's name"),
        ({"name": "../x"}, "should match pattern"),
        ({"selector": '{job="a"'}, "matchers in braces"),
        ({"selector": '{job="a"} |= "}"'}, "`line_regex`"),
        ({"selector": r'{pod=~"w\-0"}'}, "backticks"),
        ({"selector": '{rank="1"}', "structured_metadata": ["rank"]}, "matches nothing in `selector`"),
        ({"selector": '{job=~".*"}', "structured_metadata": ["job_id"]}, "needs a matcher on an indexed label"),
        ({"line_regex": "Xid(?= )"}, "no lookaround"),
        ({"line_regex": "Xid (PCI"}, "unmatched bracket"),
    ],
)
def test_a_stream_that_cannot_work_is_refused(change, complaint):
    with pytest.raises(ValidationError, match=re.escape(complaint)):
        LokiSettings(url=URL, streams=[JOB | change])


def test_names_must_not_clash():
    with pytest.raises(ValidationError, match="two streams are named job"):
        LokiSettings(url=URL, streams=[JOB, JOB])
    with pytest.raises(ValidationError, match="cause is reserved"):
        LokiOutputSettings(url=URL, labels={"cause": "x"})


@pytest.mark.parametrize(
    ("regex", "sent"),
    [
        ("a.*b.*?c", r"a[^\n]*b[^\n]*?c"),
        (r"\\.*", r"\\[^\n]*"),
        *((same, same) for same in (r"a\.*", "[].*]", r"\Q.*\E")),
    ],
)
def test_only_a_true_dot_star_is_rewritten(regex, sent):
    assert logql.line_filter(logql.check_line_regex(regex)) == f"|~ `{sent}`"


def test_metadata_is_matched_whole_in_the_pipeline():
    stream = LokiStream(**JOB, selector='{a="},", }', structured_metadata=["job_id"], cluster_label="cluster")
    attempt = Attempt(workload=Workload(id="7+0", cluster="east"), aliases=frozenset({"7"}))
    assert list(JobQueries(stream, attempt)) == [r'{a="},", cluster=`east`} | job_id=~`^(?:7|7\+0)$`']


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"log": json.dumps({"msg": "failed", "error": "no space"}) + "\n"}, EntryMessage("failed\nno space")),
        ({"MESSAGE": [88, 105, 100, 255], "_TRANSPORT": "kernel"}, EntryMessage("Xid\ufffd", "kernel")),
        ({"body": {"text": "nested"}}, EntryMessage("nested")),
        ({"log": "\n"}, EntryMessage("")),
        ({"log": "{torn"}, EntryMessage("{torn")),
        ({"message": 3}, EntryMessage('{"message": 3}')),
    ],
)
def test_unwrapping(record, message):
    assert unwrap(json.dumps(record), [*LokiStream(**JOB).message_keys, "body.text"]) == message


@pytest.mark.parametrize(
    ("message", "lines"),
    [
        (EntryMessage("Mar  4 04:00:00 its-own-name systemd[1]: Started"), ["systemd[1]: Started"]),
        (EntryMessage("<4>1 2026-03-04T04:00:00Z gpu-1 kernel - - - NVRM: Xid"), ["kernel: NVRM: Xid"]),
        (EntryMessage("NVRM: Xid\nmore", "kernel"), ["kernel: NVRM: Xid", "kernel: more"]),
        (EntryMessage("up", "NetworkManager"), ["networkmanager: up"]),
        (EntryMessage("[12.000001] NVRM: Xid"), ["unknown: [12.000001] NVRM: Xid"]),
    ],
)
def test_a_nodes_entry_becomes_syslog(message, lines):
    expected = [f"2026-03-04T12:00:00.000000+00:00 gpu-1 {line}" for line in lines]
    assert format_as_syslog(NOON, "gpu-1", message, Hosts(["gpu-1"])).splitlines() == expected


@pytest.mark.parametrize(
    ("entries", "dated"),
    [
        ({0: "one", 60: "two"}, {0: "12:00:00", 60: "12:01:00"}),
        ({0: "one", 5: "two"}, {5: "12:00:05"}),
        ({0: "0: [2026-03-04 12:00:00] one", 60: "[rank1]:[E304 12:01:00.1 a.cpp:1] two"}, {}),
        ({0: "[0]:", 0.2: "  host : gpu-1", 30.1: "end"}, {30.1: "12:00:30"}),
        ({0: "retrying", 0.2: "Traceback (most recent call last):", 30.1: "end"}, {30.1: "12:00:30"}),
    ],
)
def test_a_time_goes_below_an_undated_line_but_not_between_lines_that_are_read_together(entries, dated):
    lines = JobLineDater()
    below = {
        second: lines.render(NOON + int(second * 10**9), text).removeprefix(f"{text}\n")
        for second, text in reversed(entries.items())
    }
    assert {second: text[14:22] for second, text in below.items() if text} == dated


def test_sources_are_distinct_safe_paths_whatever_the_order_of_arrival():
    def sources(names):
        stream = LokiStream(**JOB)
        logs = LogBuilder(stream, JobQueries(stream, Attempt(workload=Workload(id="77"))), "UTC", Spool())
        for name in names:
            logs.prepend(LokiEntry(NOON, f"{name}\ud800", {"filename": name}, {}))
        return {each.source: each.stream.read(1000) for each in logs.finish()}

    names = ["/a/out.log", "/b/out.log", "/b/OUT.log", "..", "../../x", "a\\b\n", "n" * 500]
    found = sources(names)
    assert found == sources(names[::-1])
    assert len({source.lower() for source in found}) == len(names)
    assert all(
        re.fullmatch(r"[\w+-][\w.+-]{0,200}", PurePosixPath(each).relative_to("loki/job").as_posix()) for each in found
    )
