"""Reading a traceback: its frames, what became of its exception, and which lines are only source."""

import subprocess
import sys

import pytest

from gpu_attribution.engine.model.inputs import Tuning
from gpu_attribution.engine.model.tracebacks import Frame
from helpers.support import caught, events_in, uncaught


def printed_by(tmp_path, program):
    (tmp_path / "train.py").write_text(program)
    return subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True).stderr


def fates(text):
    return [(each.fields["exception"].rstrip(": "), *each.traceback[1:]) for each in events_in(text) if each.traceback]


FAIL = "import atexit, threading, traceback, multiprocessing\ndef fail():\n    {}['label']\n"


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("fail()", [("KeyError", "uncaught", None)]),
        (
            "def main():\n    try:\n        fail()\n    except KeyError:\n        traceback.print_exc()\nmain()",
            [("KeyError", "caught", None)],
        ),
        ("threading.Thread(target=fail).start()", [("KeyError", "handled", None)]),
        ("atexit.register(fail)", [("KeyError", "shutdown", None)]),
        ("class Loader:\n    def __del__(self):\n        fail()\nLoader()", [("KeyError", "shutdown", None)]),
        (
            "try:\n    fail()\nexcept KeyError as error:\n    raise ValueError('no label') from error",
            [("KeyError", "uncaught", "cause"), ("ValueError", "uncaught", None)],
        ),
        (
            "try:\n    fail()\nfinally:\n    clean_up()",
            [("KeyError", "uncaught", "context"), ("NameError", "uncaught", None)],
        ),
        ("class BadShard(Exception): ...\nraise BadShard('no index')", [("BadShard", "uncaught", None)]),
    ],
    ids=["uncaught", "caught", "thread", "atexit", "finalizer", "raise from", "finally", "any name"],
)
def test_the_fate_of_an_exception_that_python_really_printed(tmp_path, program, expected):
    assert fates(printed_by(tmp_path, FAIL + program)) == expected


def test_frames_have_their_source(tmp_path):
    (event,) = events_in(printed_by(tmp_path, FAIL + "fail()"))
    frames = [frame._replace(file=frame.file.rpartition("/")[2]) for frame in event.traceback.frames]
    assert frames == [Frame("train.py", 4, "<module>", "fail()"), Frame("train.py", 3, "fail", "{}['label']")]


def test_each_rank_gets_its_own_frames_from_interleaved_lines():
    first, second = uncaught("KeyError: 'a'", "a.py"), uncaught("KeyError: 'b'", "b.py")
    text = "".join(f"[rank0]: {one}\n[rank1]: {other}\n" for one, other in zip(first, second, strict=True))
    assert [(each.rank, each.traceback.frames[0].file) for each in events_in(text)] == [(0, "a.py"), (1, "b.py")]


@pytest.mark.parametrize("prefix", ["", "[rank3]: ", "12: ", "ERROR 01-05 12:00:00 [core.py:515] "])
@pytest.mark.parametrize(
    "code",
    [
        "data = next(self.batches)  # may raise StopIteration",
        'check(code, "CUDA error: uncorrectable ECC error encountered")',
        "step()  # RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB",
    ],
)
def test_a_source_line_is_never_a_message(prefix, code):
    text = "".join(f"{prefix}{line}\n" for line in uncaught("KeyError: 'label'", code=code))
    assert [event.summary for event in events_in(text)] == ["KeyError: 'label'"]


def test_one_message_with_two_fates_gives_two_events():
    lines = [*uncaught("KeyError: 'a'"), "Exception ignored in: <function Loader.__del__>", *caught("KeyError: 'a'")]
    assert [fate for _, fate, _ in fates("\n".join(lines))] == ["uncaught", "shutdown"]


def test_a_storm_of_ranks_keeps_its_tracebacks():
    error = uncaught("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB.")
    text = "".join(f"[rank{rank}]: {line}\n" for rank in range(1000, 1400) for line in error)
    events = events_in(text, tuning=Tuning(storm_hits=1))
    assert len(events) == 400
    assert {event.traceback.fate for event in events} == {"uncaught"}
