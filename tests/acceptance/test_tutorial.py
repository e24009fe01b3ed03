"""The tutorial's commands print what it shows."""

import re
import shlex

import pytest

from helpers.command import attribution
from helpers.support import ROOT

SESSIONS = re.findall(r"^\$ attribution (.*?)\n(.*?)^```", (ROOT / "docs" / "tutorial.md").read_text(), re.M | re.S)


@pytest.mark.new_process
@pytest.mark.parametrize(("command", "shown"), SESSIONS, ids=[command for command, _ in SESSIONS])
def test_the_output_is_as_shown(command, shown):
    """A line of three dots stands for any lines."""
    code, out, _ = attribution(*shlex.split(command), cwd=ROOT)
    pattern = "".join("(?:.*\n)*" if line == "...\n" else re.escape(line) for line in shown.splitlines(keepends=True))
    assert code == 0 and re.fullmatch(pattern, out), out
