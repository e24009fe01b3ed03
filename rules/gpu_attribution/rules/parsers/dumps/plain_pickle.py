"""Loads a pickle that holds nothing but plain values. Every opcode is checked before any is run."""

import io
import pickle
import pickletools
import re
from functools import cache
from typing import NoReturn

_CALLING_NAMES = ("EXT", "NEWOBJ", "GLOBAL", "STACK_GLOBAL", "REDUCE", "BUILD", "INST", "OBJ", "PERSID", "BINPERSID")
_CALLING_OPCODES = {op.code.encode("latin-1") for op in pickletools.opcodes if op.name.startswith(_CALLING_NAMES)}
# Hashing tuples nested in tuples can overflow the stack or never end, so none is built. A dump's only tuple is a
# group's name and description, of which the name is kept.
_REPLACED = {
    pickle.EMPTY_TUPLE: pickle.EMPTY_LIST,
    pickle.TUPLE: pickle.LIST,
    pickle.TUPLE1: b"",
    pickle.TUPLE2: pickle.POP,
    pickle.TUPLE3: pickle.POP * 2,
}
# Tuples and long texts are checked one at a time. A dump has one or two for each of its entries.
_MAX_SLOW_OPCODES = 1_000_000


class _Loader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it imports a name")


def load_plain(data: bytes) -> object:
    """Raises ValueError, with the reason, for any other pickle."""
    checked = _sanitise(data)
    try:
        return _Loader(io.BytesIO(checked)).load()
    except (pickle.UnpicklingError, EOFError, TypeError, AttributeError, IndexError, ValueError) as error:
        raise ValueError(f"the pickle is damaged: {error}") from error


def _sanitise(data: bytes) -> bytes:
    """The pickle without its frames and tuples. Raises ValueError at any opcode that is not known to be harmless."""
    parts: list[bytes] = []
    position, harmless = 0, _harmless_opcodes().match
    while run := harmless(data, position):
        if len(parts) > 2 * _MAX_SLOW_OPCODES:
            raise ValueError(f"refused: it holds more than the limit of {_MAX_SLOW_OPCODES:,} tuples and long texts")
        parts.append(run[0])
        position = run.end()
        opcode = data[position : position + 1]
        if opcode in _REPLACED:
            parts.append(_REPLACED[opcode])
            position += 1
        elif opcode == pickle.FRAME:
            position += 9
        elif opcode in (pickle.BINUNICODE, pickle.SHORT_BINUNICODE):
            text = position + (5 if opcode == pickle.BINUNICODE else 2)
            end = text + int.from_bytes(data[position + 1 : text], "little")
            parts.append(data[position:end])
            position = end
        elif opcode == pickle.STOP:
            return b"".join([*parts, opcode])
        elif opcode in _CALLING_OPCODES:
            raise ValueError(f"refused: the pickle would import or call something (at byte {position:,})")
        elif len(data) - position > 9:
            raise ValueError(f"refused: the pickle holds more than plain values, or is damaged (at byte {position:,})")
        else:
            break
    raise ValueError("the pickle is cut short")


@cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """A dump has a hundred thousand opcodes, and one pattern steps over them many times faster than a loop."""

    def counted(max_size: int, padding: bytes = b"") -> bytes:
        """A length, and then that many bytes."""
        return b"(?:%b)" % b"|".join(rb"\x%02x%b.{%d}" % (size, padding, size) for size in range(max_size + 1))

    opcodes = (
        rb"[hKq\x80].",  # one byte follows: BINGET, BININT1, BINPUT, PROTO
        rb"[(\]}aesuN\x88\x89\x94]",  # containers, constants, MEMOIZE
        rb"M..|[Jj]....|G.{8}",  # BININT2, BININT, LONG_BINGET, BINFLOAT
        rb"r..[\x00-\x3f]\x00",  # LONG_BINPUT; the loader makes room for every index below it
        rb"\x8a" + counted(9),  # LONG1
        rb"X" + counted(64, rb"\x00\x00\x00"),  # BINUNICODE
        rb"\x8c" + counted(64),  # SHORT_BINUNICODE
    )
    return re.compile(b"(?:%b)*+" % b"|".join(opcodes), re.DOTALL)
