"""What a token may do."""

import hmac
from typing import Literal

from gpu_attribution.blueprint.config import ServerSettings

Scope = Literal["read", "write"]


def scope_of(settings: ServerSettings, token: str | None) -> Scope | None:
    """With no tokens configured, everyone may do everything. Writing includes reading."""
    if not settings.has_tokens:
        return "write"
    given = (token or "").encode(errors="replace")
    writes, reads = (
        any(hmac.compare_digest(given, each.get_secret_value().encode()) for each in tokens)
        for tokens in (settings.write_tokens, settings.read_tokens)
    )
    return "write" if writes else "read" if reads else None
