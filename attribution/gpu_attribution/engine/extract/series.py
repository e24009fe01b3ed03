"""Reads series in the form of the Prometheus HTTP API."""

import re

_RESPONSE = re.compile(rb'"resultType"\s*:\s*"matrix"')
_RESULT = re.compile(rb'(?:^\s*|"result"\s*:\s*)\[\s*\{\s*"(?:metric"\s*:\s*\{|values"\s*:\s*\[\s*\[)')
_OPENING = re.compile(rb'\s*(?:\{\s*"(?:status|data|resultType|result|warnings|infos)"|\[\s*\{\s*"(?:metric|values)")')


def is_series(head: bytes) -> bool:
    """Whether the start of a file is that of a saved answer to a range query."""
    head = head[:4096].removeprefix(b"\xef\xbb\xbf")
    return bool(_OPENING.match(head) and (_RESPONSE.search(head) or _RESULT.search(head)))
