"""Damages sound input a little, so that a parser gets far into it before it meets the surprise."""

import json
import os
import random
import re

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

NUMBERS = [
    *(b"", b"0", b"00", b"-1", b"1", b"13", b"29", b"61", b"99", b"9999", b"0.0", b".", b"1.2.3", b"1,", b"0x"),
    *(b"1e999", b"nan", b"inf", b"4294967296", b"9" * 12, b"9" * 19, b"9" * 40, b"9" * 400, b"9" * 5000),
    *("\N{SUPERSCRIPT TWO}".encode(), "\N{ARABIC-INDIC DIGIT THREE}".encode(), b"[1-999999999]"),
]
PIECES = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"'#%(),-./:;<=>[\\]{|}\x1f\x7f\x85\xff"),
    *(
        b"",
        b"N/A",
        b"None",
        b"null",
        b"Unknown",
        b"\\ud800",
        b"\xed\xa0\x80",
        b"\xef\xbb\xbf",
        b"[" * 2000,
        b"x" * 5000,
    ),
    *(b"\x1b[2J", b"\x1b]0;x\x07", b"\x1bc", b"\\u001b", "\x9b\u202e\u2028".encode(), b"{0}", b"%s"),
]
VALUES = [None, True, 0, -1, 2**70, 10**400, 1.5, float("nan"), float("inf"), "", "x", "\x1b\ud800", "9" * 5000, [], {}]
VALUES += [[[]], [None], [{}], {"a": []}]


def fuzzing(examples):
    """FUZZ_TIMES=100 runs a hundred times as many, and other ones each time."""
    times = int(os.environ.get("FUZZ_TIMES", "1"))
    return settings(
        max_examples=examples * times,
        derandomize=times == 1,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


# Hypothesis favours small numbers, which would put most changes at a file's start.
chances = st.integers(0, 2**64).map(random.Random)


def mutate(data, chance):
    for _ in range(chance.choice((1, 1, 2, 3, 8))):
        data = chance.choice((_number, _number, _everywhere, _word, _span, _lines))(data, chance)
    return data


def mutate_value(value, chance):
    """Of what JSON or a pickle holds."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        value = value.copy()
        key = chance.choice(list(value) if isinstance(value, dict) else [-1, chance.randrange(len(value))])
        if chance.random() < 0.1:
            del value[key]
        else:
            value[key] = mutate_value(value[key], chance)
        return value
    return chance.choice(VALUES)


def mutate_file(data, chance):
    try:
        return (
            json.dumps(mutate_value(json.loads(data), chance)).encode()
            if chance.random() < 0.7
            else mutate(data, chance)
        )
    except (ValueError, RecursionError):
        return mutate(data, chance)


def _replace(pattern, data, chance, choices):
    start, end = chance.choice([match.span() for match in re.finditer(pattern, data)] or [(0, 0)])
    return data[:start] + chance.choice(choices) + data[end:]


def _number(data, chance):
    return _replace(rb"\d+", data, chance, NUMBERS)


def _everywhere(data, chance):
    number = chance.choice(re.findall(rb"\d+", data) or [b"0"])[:20]
    other = chance.choice(NUMBERS)
    return re.sub(rb"(?<!\d)%b(?!\d)" % number, lambda _: other, data, count=50)


def _word(data, chance):
    return _replace(chance.choice((rb"\w+", rb"[^\s|,=]+", rb"\W")), data, chance, PIECES)


def _span(data, chance):
    start = chance.randint(0, len(data))
    return data[:start] + chance.choice(PIECES) + data[start + chance.choice((0, 1, 4, 30, len(data))) :]


def _lines(data, chance):
    lines = data.split(b"\n")
    one, other = chance.randrange(len(lines)), chance.randrange(len(lines))
    lines[one : one + chance.choice((0, 1, 5))] = lines[other : other + chance.choice((0, 1, 3))]
    return b"\n".join(lines)
