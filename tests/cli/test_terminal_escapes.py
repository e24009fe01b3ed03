"""Nothing in the input steers the terminal, whether the output is coloured or not."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from helpers.support import write

# A title, a reset, a cleared screen in its one-character form, rubbing out, and reversed text.
STEERING = "\x1b]0;title\x07\x1bc\x9b2J\x08\u202e"
ESCAPED = STEERING.encode("unicode_escape").decode().replace("\\x", "\\u00")
OUR_COLOURS = re.compile(r"\x1b\[[\d;]*m")
RULE = f"""\
from gpu_attribution.engine import Phase, rule


@rule(Phase.SCOPE)
def talkative(job):
    "Prints."
    print("shown {ESCAPED}")
    yield from ()
"""


def on_a_terminal(arguments, folder):
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("attribution"), *arguments]
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    shown = b""
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with suppress(OSError):  # how Linux says that the other end has closed
            while block := os.read(ours, 2**16):
                shown += block
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")


@pytest.mark.parametrize(
    "arguments",
    [
        ["diagnose", "job", "--explain"],
        ["diagnose", "job", "--json"],
        ["diagnose", "job", "--rules", "rules"],
        ["diagnose", "broken"],
        ["diagnose", f"shown{STEERING}"],
        ["diagnose", f"--shown{STEERING}"],
    ],
    ids=["report", "json", "a site's print", "bad job.toml", "missing path", "bad flag"],
)
def test_only_our_own_colours_arrive(arguments, tmp_path):
    files = {
        "job/job.toml": f'id = "7{ESCAPED}"\nname = "{ESCAPED}"',
        f"job/train{STEERING}.log": f"{'starting ' * 200}\nValueError: shown \x1b[8m{STEERING}\n",
        f"job/cut{STEERING}.gz": b"\x1f\x8b\x08",
        "broken/job.toml": f'"shown{ESCAPED}" = 1',
        "rules/talkative.py": RULE,
    }
    shown = on_a_terminal(arguments, write(tmp_path, files))
    assert "shown" in shown
    assert "\x1b[8m" not in shown
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", OUR_COLOURS.sub("", shown))
