"""No pattern that ships may blow up on the worst text that it can be given.

This measures no speed. A pattern whose work grows with the square of the length takes a twentieth of the guard's
time or so, and one that grows faster takes many times the guard's.
"""

import importlib
import pkgutil
import re
import signal
from contextlib import contextmanager
from dataclasses import fields

import pytest

from gpu_attribution.engine.extract.reports import MAX_LEAD_IN_BYTES
from gpu_attribution.engine.model.signature_search import SEARCH_WINDOW_BYTES
from gpu_attribution.engine.text import masking
from gpu_attribution.engine.text.patterns import compiled
from gpu_attribution.engine.text.prefix import LINE_HEAD_BYTES, MAX_PREFIX_BYTES
from gpu_attribution.engine.text.reading import HEAD_BYTES, PEEK_BYTES
from gpu_attribution.engine.text.secrets import commands, named, tokens, values
from gpu_attribution.rules.loading.backtracking import hostile_lines
from helpers.support import ruleset

pytestmark = pytest.mark.slow

GUARD_SECONDS = 2


@contextmanager
def guard():
    def stop(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, stop)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def blow_ups(patterns, length, how="search", lines=1):
    """Of named patterns, each with the start of the text that it could not finish."""
    found = {}
    with guard():
        for name, pattern in patterns:
            pattern = compiled(pattern) if isinstance(pattern, str) else pattern
            for line in hostile_lines(pattern.pattern, length, pattern.flags):
                text = b"\n".join([line] * lines)
                signal.setitimer(signal.ITIMER_VIRTUAL, GUARD_SECONDS)
                try:
                    getattr(pattern, how)(text.decode("latin-1") if isinstance(pattern.pattern, str) else text)
                except TimeoutError:
                    found[name] = line[:80]
                    break
                finally:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return found


@pytest.mark.parametrize("pattern", [r"lease (\w+ ?)+$", r"a.*b.*c.*d", r"(?:x|\w)(?:\d|\w\w?)+!", r"\w+\d*\w+: lost"])
def test_the_hostile_lines_find_what_blows_up(pattern, monkeypatch):
    monkeypatch.setitem(globals(), "GUARD_SECONDS", 0.2)
    assert list(blow_ups([("bad", pattern)], SEARCH_WINDOW_BYTES)) == ["bad"]


def test_signatures():
    assert blow_ups(((each.id, each.pattern) for each in ruleset().signatures), SEARCH_WINDOW_BYTES) == {}


@pytest.mark.parametrize(
    ("key", "size"),
    [("before", SEARCH_WINDOW_BYTES), ("after", 4 * SEARCH_WINDOW_BYTES), ("traceback", 4 * SEARCH_WINDOW_BYTES)],
)
@pytest.mark.parametrize("length", [200, SEARCH_WINDOW_BYTES])
def test_conditions_on_other_lines(key, size, length):
    patterns = {getattr(each, key): each.id for each in ruleset().signatures if getattr(each, key)}
    assert blow_ups(((name, pattern) for pattern, name in patterns.items()), length, lines=size // length) == {}


def test_prefix_readers():
    assert blow_ups(((each.name, each.pattern) for each in ruleset().time_readers), LINE_HEAD_BYTES) == {}
    assert blow_ups(((each.name, each.pattern) for each in ruleset().prefix_parts), MAX_PREFIX_BYTES) == {}


def test_forms_of_report():
    forms = [
        *(each for each in vars(ruleset().report_forms).items() if each[0] != "tracebacks"),
        *((each.id, each.lead_in) for each in ruleset().signatures if each.lead_in),
    ]
    assert blow_ups(forms, 2 * MAX_LEAD_IN_BYTES) == {}
    assert blow_ups(forms, MAX_LEAD_IN_BYTES, "fullmatch") == {}


def test_forms_of_traceback():
    forms = ruleset().report_forms.tracebacks
    of_a_line = (forms.start, *forms.frames, forms.decoration, forms.cause_link, forms.context_link)
    assert blow_ups(enumerate(of_a_line), 4096) == {}
    assert blow_ups(forms.fates, 4096, lines=6) == {}


def test_formats():
    formats = [(each.name, each.pattern) for each in ruleset().formats]
    assert blow_ups(formats, HEAD_BYTES, "match") == {}
    assert blow_ups(formats, HEAD_BYTES // 4, "match", lines=4) == {}
    assert blow_ups([("error", ruleset().error_like), ("routine", ruleset().not_an_error)], SEARCH_WINDOW_BYTES) == {}
    assert blow_ups([("boilerplate", ruleset().boilerplate)], SEARCH_WINDOW_BYTES) == {}


def test_printouts():
    keys = {"opens", "holds", "keeps", "dated_by"}
    patterns = [
        (f"{reader.name}: {field.name}", getattr(reader, field.name))
        for reader in ruleset().printout_readers
        for field in fields(reader)
        if field.name in keys and getattr(reader, field.name)
    ]
    assert patterns and blow_ups(patterns, 2048, "match") == {}


def test_secrets():
    """Each finder searches whole lines, whose length has no small limit."""
    modules = (masking, commands, named, tokens, values)
    patterns = [each for module in modules for each in vars(module).values() if isinstance(each, re.Pattern)]
    patterns += [each for *own, _ in commands._OPTIONS for each in own]
    with guard():
        for pattern in patterns:
            for line in hostile_lines(pattern.pattern, 2 * SEARCH_WINDOW_BYTES, pattern.flags):
                signal.setitimer(signal.ITIMER_VIRTUAL, GUARD_SECONDS)
                masking.mask(line.decode("latin-1"))


@pytest.mark.parametrize("package", ["engine", "rules", "blueprint"])
def test_every_other_compiled_pattern(package):
    root = importlib.import_module(f"gpu_attribution.{package}")
    names = [each.name for each in pkgutil.walk_packages(root.__path__, f"{root.__name__}.")]
    patterns = {
        value: f"{module}.{name}"
        for module in names
        for name, value in vars(importlib.import_module(module)).items()
        if isinstance(value, re.Pattern)
    }
    assert patterns and blow_ups(((name, pattern) for pattern, name in patterns.items()), PEEK_BYTES, "fullmatch") == {}
