"""Tells this cluster's evidence from another's, where both are kept in one place. Node names and job ids repeat."""

import ipaddress
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpu_attribution.engine import Coverage, Workload
from gpu_attribution.engine.text.wording import listed, printable, shorten

CLUSTER_LABELS = ("cluster", "cluster_name", "cluster_id", "slurm_cluster", "k8s_cluster", "k8s_cluster_name")
# Some of one cluster's sources may well lack these, so only two different values show two clusters.
_SITE_LABELS = ("site", "datacenter", "dc", "region", "env", "environment", "__tenant_id__")
DISTINGUISHING_LABELS = (*CLUSTER_LABELS, *_SITE_LABELS)
USER_LABELS = ("user", "username", "slurm_user", "slurm_job_user")

_LEFT_OUT, _IN_DOUBT = "left out, as it is from another cluster", "not read, as two clusters may be mixed"

# The `node_domains` setting; None if it is not set.
Domains = Sequence[str] | None


class SourceOrigin(NamedTuple):
    """All that a line or a series says of where it comes from."""

    # One cluster's sources in the same group are labelled alike, such as those of one Loki stream.
    group: str
    # In the scheduler's spelling; empty for a job's output.
    node: str
    domain: str
    labels: tuple[tuple[str, str], ...] = ()

    def get(self, label: str) -> str | None:
        return dict(self.labels).get(label)


class Exclusion(NamedTuple):
    reason: str
    # Whether the evidence is known to be another cluster's. If it may be this one's, a setting has to say.
    certain: bool


@lru_cache(maxsize=2**16)
def domain_of(host: str) -> str:
    """Of a name that may have a port; empty for a short name or an address."""
    name = host.partition(":")[0].lower().rstrip(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        domain = name.partition(".")[2]
        return "" if domain in ("localdomain", "local") else domain
    return ""


def labels_of(get: Callable[[str], str | None], names: Iterable[str]) -> tuple[tuple[str, str], ...]:
    return tuple((name, value) for name in names if (value := get(name)))


def is_marked_as_own(origin: SourceOrigin, workload: Workload) -> bool:
    """Whether a label holds the scheduler's name for the cluster."""
    name = (workload.cluster or "").lower()
    return any(value.lower() == name for label, value in origin.labels if label in DISTINGUISHING_LABELS)


def find_exclusions(
    origins: Collection[SourceOrigin], workload: Workload, domains: Domains, setting: str
) -> dict[SourceOrigin, Exclusion]:
    """The origins that must not be read for this job. `setting` is where a label's value can be required."""
    refused = dict(_by_user(origins, workload))
    if domains is not None:
        for each in origins:
            if each.domain and not any(_same_domain(each.domain, own) for own in domains):
                refused[each] = Exclusion(f"the domain {each.domain} is not in node_domains", certain=True)
    for label in DISTINGUISHING_LABELS:
        rest = [each for each in origins if each not in refused]
        refused |= _by_label(label, rest, workload, setting, domains or ())
    if domains is None:
        refused |= _by_domain([each for each in origins if each not in refused], workload)
    return refused


def exclusion_coverage(refused: Iterable[Exclusion], source: str) -> Iterator[Coverage]:
    """Evidence that may be this cluster's and was not read fails the collector."""
    for reason, certain in sorted(set(refused))[:5]:
        lead = _LEFT_OUT if certain else _IN_DOUBT
        yield Coverage(collector="", status="empty" if certain else "error", source=source, error=f"{lead}: {reason}")


def sources_with_exclusions(coverage: Iterable[Coverage]) -> tuple[str, ...]:
    """Each is a source's name, or how the names of several begin."""
    return tuple(e.source for e in coverage if e.source and (e.error or "").startswith((_LEFT_OUT, _IN_DOUBT)))


def _by_user(origins: Iterable[SourceOrigin], workload: Workload) -> Iterator[tuple[SourceOrigin, Exclusion]]:
    for origin in origins if workload.user else ():
        users = [user for label, user in origin.labels if label in USER_LABELS and not user.isdecimal()]
        if users and workload.user not in users:
            yield origin, Exclusion("a job of the same id that is another user's", certain=True)


def _by_label(
    label: str, origins: Sequence[SourceOrigin], workload: Workload, setting: str, domains: Sequence[str]
) -> Iterator[tuple[SourceOrigin, Exclusion]]:
    values = {value for each in origins if (value := each.get(label))}
    if not values:
        return
    own = {each for each in origins if is_marked_as_own(each, workload) or each.domain in domains}
    own_values = {value for each in own if (value := each.get(label))}
    own_groups = {each.group for each in own if each.get(label)}
    unlabelled_groups = {each.group for each in origins if not each.get(label)} if label in CLUSTER_LABELS else set()
    fix = f"say which is {workload.cluster or 'this cluster'} with {setting}"
    shown = listed([_shown(value) for value in sorted(values)])
    partly = Exclusion(f"some have the label {label} ({shown}) and some do not; {fix}", certain=False)
    for origin in (each for each in origins if each not in own):
        value = origin.get(label)
        if value is None:
            if origin.group in own_groups & unlabelled_groups:
                yield origin, partly
        elif own_values:
            if value not in own_values:
                yield origin, Exclusion(f"the label {label} is {_shown(value)}", certain=True)
        elif len(values) > 1:
            yield origin, Exclusion(f"the label {label} is {shown}; {fix}", certain=False)
        elif origin.group in unlabelled_groups:
            yield origin, partly


def _by_domain(origins: Sequence[SourceOrigin], workload: Workload) -> Iterator[tuple[SourceOrigin, Exclusion]]:
    stated = {domain_of(node) for node in workload.nodes} - {""}
    undecided = []
    for origin in (each for each in origins if each.domain):
        # Where the scheduler gives full names, they decide.
        expected = {domain_of(origin.node)} - {""} if origin.node else stated
        if any(_same_domain(origin.domain, each) for each in expected):
            continue
        if expected and origin.node:
            yield origin, Exclusion(f"the scheduler's nodes are not in {_shown(origin.domain)}", certain=True)
        else:
            undecided.append(origin)
    seen = {each.domain for each in undecided} | (stated if any(not each.node for each in undecided) else set())
    own = {each.domain for each in undecided if is_marked_as_own(each, workload)}
    own = own or {domain for domain in seen if (workload.cluster or "").lower() in domain.split(".")}
    short = {(each.group, each.node) for each in origins if not each.domain}
    fix = "set node_domains to the domains of this cluster's hosts"
    for origin in undecided:
        if any(_same_domain(origin.domain, each) for each in own):
            continue
        if own:
            yield (
                origin,
                Exclusion(f"hosts in {_shown(origin.domain)}; if they are ours, set node_domains", certain=True),
            )
        elif not all(_same_domain(origin.domain, each) for each in seen):
            yield origin, Exclusion(f"hosts are in {listed(list(map(_shown, sorted(seen))))}; {fix}", certain=False)
        elif (origin.group, origin.node) in short:
            reason = f"hosts are named with and without {_shown(origin.domain)}; {fix}, or to [] if they have none"
            yield origin, Exclusion(reason, certain=False)


def _same_domain(one: str, other: str) -> bool:
    """A host may give only the first parts of its domain."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _shown(value: str) -> str:
    return shorten(printable(value), 80)
