"""Where an attempt ran among the NVLink domains."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Domain:
    name: str
    # Its nodes, and how many of them the job had.
    size: int
    used: int


@dataclass(frozen=True, kw_only=True)
class BlastRadius:
    """How far a fault reached in one domain."""

    domain: str
    # Whether it lies in nodes, or in the fabric that the whole domain shares.
    scope: Literal["node", "domain"]
    failed: tuple[str, ...]
    # The job's nodes in the domain, and those of its other nodes that logged NVLink errors as a result.
    slice: tuple[str, ...]
    echoes: tuple[str, ...]
    # The domain's nodes outside the job.
    neighbours: tuple[str, ...]
    summary: str


@dataclass(frozen=True, kw_only=True)
class Replacement:
    """How the job's slice of one domain can be made whole."""

    domain: str
    outcome: Literal["spare", "move", "unknown"]
    failed: tuple[str, ...]
    # One for each failed node, if the outcome is `spare`.
    spares: tuple[str, ...] = ()
    # A domain with room for the whole slice, if it must move and one is known.
    move_to: str | None = None
    # When the scheduler gave the nodes' states; None if the outcome does not rest on them.
    as_of: datetime | None = None
    summary: str


@dataclass(frozen=True, kw_only=True)
class Racks:
    """The domains of a job, and what the loss of a node means for it."""

    source: str | None = None
    domains: tuple[Domain, ...] = ()
    # How many would have done, given the segment size that the job stated, if any.
    domains_needed: int = 0
    segment: int | None = None
    nodes_without_domain: int = 0
    blast_radius: tuple[BlastRadius, ...] = ()
    replacements: tuple[Replacement, ...] = ()
