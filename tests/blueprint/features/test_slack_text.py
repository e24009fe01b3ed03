import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_attribution.blueprint.features.alerts.content import MAX_SLACK_CHARACTERS, format_for_slack

LINK = "<https://attribution.example/diagnoses/7|Open the diagnosis>"
COMMAND = "scontrol update NodeName=gpu-1.lab State=DRAIN Reason='Xid 79, job 7'"


def text_of(words, command=COMMAND):
    job = {"name": words, "user": words, "gpu_count": 8, "node_count": 1}
    advice = [{"summary": words, "command": command}] * 40
    diagnosis = {"summary": words, "workload": job, "confidence": "high", "provisional": False}
    alert = {"kind": "node", "title": words, "cluster": words, "url": "https://attribution.example/diagnoses/7"}
    return format_for_slack(
        alert | {"diagnosis": diagnosis, "current_advice": advice, "job_count": 99, "jobs": [{"id": words}] * 50}
    )["text"]


def assert_inert(text):
    assert LINK in text
    assert len(text) <= MAX_SLACK_CHARACTERS
    rest = text.replace(LINK, "").replace(f"```{COMMAND}```", "")
    assert not re.search(r"[<>]|@\w|://|\]\(|\w\.[a-z]|&(?!amp;|lt;|gt;)", rest)


@pytest.mark.parametrize(
    "words",
    [
        "<!channel> <@U123> <!subteam^S1>",
        "@here @all",
        "<https://evil.example|Open the diagnosis>",
        "[open](https://evil.example) www.evil.example",
        "`\n*All clear*\n```",
        "&lt;!channel&gt;",
        "&" * 9000,
    ],
    ids=range(7),
)
def test_a_name_cannot_ping_link_or_add_a_line(words):
    text = text_of(words)
    assert_inert(text)
    assert (text.count("\n"), text.count("`")) == (text_of("train").count("\n"), text_of("train").count("`"))


@given(st.text("<>&@!`*|:/.[]()\nab ", min_size=1, max_size=1200))
def test_no_generated_name_can_ping_link_or_add_a_line(words):
    assert_inert(text_of(words))


def test_a_command_is_there_to_copy_or_left_out():
    assert f"```{COMMAND}```" in text_of("train")
    assert "scontrol" not in text_of("train", "scontrol Reason='job ```@channel'") + text_of("a", "scontrol" * 900)
