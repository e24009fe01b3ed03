"""Reads a file to which a tool's JSON output was saved one or more times."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from gpu_attribution.engine.text.reading import decode

T = TypeVar("T")

# A file may begin with a line that a loop printed above each document, such as a rank or a date.
HEADING = r"\s*(?:[^\n\[{][^\n]{0,200}\n\s*)?"


def read_documents(data: bytes, start: str, tool: str, read: Callable[[Any, int, str], T]) -> list[T]:
    """Calls `read` with each document, its line number and the line above it. Documents begin where `start` matches.

    A document that is cut short or malformed ends the reading. If it is the first, this raises ValueError.
    """
    text, decoder, pattern = decode(data), json.JSONDecoder(), re.compile(start)
    found: list[T] = []
    position, number = 0, 1
    while match := pattern.search(text, position):
        between = text[position : match.start()]
        number += between.count("\n")
        try:
            document, position = decoder.raw_decode(text, match.start())
            found.append(read(document, number, between.strip().rpartition("\n")[2]))
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError, OverflowError) as error:
            if not found:
                raise ValueError(
                    f"it is cut short, or is not {tool}'s JSON: {type(error).__name__}: {error}"
                ) from error
            break
        number += text.count("\n", match.start(), position)
    return found
