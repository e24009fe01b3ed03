"""Tells this cluster's evidence from another's in a shared store, where node names and job ids may repeat."""

import ipaddress
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from gpu_attribution.engine import Coverage, Workload
from gpu_attribution.engine.text.wording import listed, printable, shorten

CLUSTER_LABELS = ("cluster", "cluster_name", "cluster_id", "slurm_cluster", "k8s_cluster", "k8s_cluster_name")
# Some of one cluster's sources may lack these labels, so only two different values prove two clusters.
_SITE_LABELS = ("site", "datacenter", "dc", "region", "env", "environment", "__tenant_id__")
DISTINGUISHING_LABELS = (*CLUSTER_LABELS, *_SITE_LABELS)
USER_LABELS = ("user", "username", "slurm_user", "slurm_job_user")

_CERTAIN_PREFIX, _UNCERTAIN_PREFIX = "left out, as it is from another cluster", "not read, as two clusters may be mixed"

# The value of the `node_domains` setting; None if it is not set.
Domains = Sequence[str] | None


class SourceOrigin(NamedTuple):
    """What a log line or a series says about where it comes from."""

    # Within a group, such as one Loki stream, all of one cluster's sources are labelled alike.
    group: str
    # The node as the scheduler spells it; empty for a job's output.
    node: str
    domain: str
    labels: tuple[tuple[str, str], ...] = ()

    def get(self, label: str) -> str | None:
        return dict(self.labels).get(label)


class Exclusion(NamedTuple):
    """Why the evidence of an origin is not read."""

    reason: str
    # Whether the evidence is known to be another cluster's. If not, the operator must settle it with a setting.
    certain: bool


@lru_cache(maxsize=2**16)
def domain_of(host: str) -> str:
    """The domain of a host name, which may have a port. Empty for a short name or an IP address."""
    name = host.partition(":")[0].lower().rstrip(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        domain = name.partition(".")[2]
        return "" if domain in ("localdomain", "local") else domain
    return ""


def labels_of(get: Callable[[str], str | None], names: Iterable[str]) -> tuple[tuple[str, str], ...]:
    return tuple((name, value) for name in names if (value := get(name)))


def _has_own_label(origin: SourceOrigin, workload: Workload) -> bool:
    """Whether one of the origin's labels holds the scheduler's name for the cluster."""
    name = (workload.cluster or "").lower()
    return any(value.lower() == name for label, value in origin.labels if label in DISTINGUISHING_LABELS)


def is_known_as_own(origin: SourceOrigin, workload: Workload, domains: Domains) -> bool:
    return _has_own_label(origin, workload) or origin.domain in (domains or ())


def labels_to_compare(selected: Collection[str | None], cluster_label: str | None) -> tuple[str, ...] | None:
    """The labels that may tell clusters apart. None if the queries already select on a cluster's label."""
    if any(label in selected for label in (*CLUSTER_LABELS, cluster_label or "")):
        return None
    return tuple(label for label in DISTINGUISHING_LABELS if label not in selected)


def find_exclusions(
    origins: Collection[SourceOrigin], workload: Workload, domains: Domains, setting: str
) -> dict[SourceOrigin, Exclusion]:
    """The origins that must not be read for this job. `setting` names the key with which to choose a cluster."""
    excluded = {}
    for each in origins:
        users = [name for label, name in each.labels if label in USER_LABELS and not name.isdecimal()]
        if domains is not None and each.domain and not any(_same_domain(each.domain, own) for own in domains):
            excluded[each] = Exclusion(f"the domain {each.domain} is not in node_domains", certain=True)
        elif workload.user and users and workload.user not in users:
            excluded[each] = Exclusion("a job of the same id that is another user's", certain=True)
    for label in DISTINGUISHING_LABELS:
        rest = [each for each in origins if each not in excluded]
        excluded |= _exclude_by_label(label, rest, workload, setting, domains)
    if domains is None:
        excluded |= _exclude_by_domain([each for each in origins if each not in excluded], workload)
    return excluded


def exclusion_coverage(exclusions: Iterable[Exclusion], source: str) -> Iterator[Coverage]:
    """Reports what was not read. Evidence that may be this cluster's counts as a failure of the collector."""
    for reason, certain in sorted(set(exclusions))[:5]:
        if certain:
            yield Coverage(collector="", status="empty", source=source, error=f"{_CERTAIN_PREFIX}: {reason}")
        else:
            yield Coverage(collector="", status="error", source=source, error=f"{_UNCERTAIN_PREFIX}: {reason}")


def sources_with_exclusions(coverage: Iterable[Coverage]) -> tuple[str, ...]:
    """The sources that `exclusion_coverage` reported. Each is a source's name, or a prefix of several."""
    prefixes = (_CERTAIN_PREFIX, _UNCERTAIN_PREFIX)
    return tuple(entry.source for entry in coverage if entry.source and (entry.error or "").startswith(prefixes))


def _exclude_by_label(
    label: str, origins: Sequence[SourceOrigin], workload: Workload, setting: str, domains: Domains
) -> Iterator[tuple[SourceOrigin, Exclusion]]:
    """Excludes origins by one label: for certain if this cluster's value is known, and else all that conflict."""
    values = {value for each in origins if (value := each.get(label))}
    if not values:
        return
    own = {each for each in origins if is_known_as_own(each, workload, domains)}
    own_values = {value for each in own if (value := each.get(label))}
    own_groups = {each.group for each in own if each.get(label)}
    unlabelled_groups = {each.group for each in origins if not each.get(label)} if label in CLUSTER_LABELS else set()
    fix = f"say which is {workload.cluster or 'this cluster'} with {setting}"
    shown = listed([_printable(value) for value in sorted(values)])
    partly_labelled = Exclusion(f"some have the label {label} ({shown}) and some do not; {fix}", certain=False)
    for origin in (each for each in origins if each not in own):
        value = origin.get(label)
        if value is None:
            if origin.group in own_groups & unlabelled_groups:
                yield origin, partly_labelled
        elif own_values:
            if value not in own_values:
                yield origin, Exclusion(f"the label {label} is {_printable(value)}", certain=True)
        elif len(values) > 1:
            yield origin, Exclusion(f"the label {label} is {shown}; {fix}", certain=False)
        elif origin.group in unlabelled_groups:
            yield origin, partly_labelled


def _exclude_by_domain(origins: Sequence[SourceOrigin], workload: Workload) -> Iterator[tuple[SourceOrigin, Exclusion]]:
    """Excludes origins by their hosts' domains, when `node_domains` does not say which are this cluster's."""
    scheduler_domains = {domain_of(node) for node in workload.nodes} - {""}
    undecided = []
    for origin in (each for each in origins if each.domain):
        # Where the scheduler gives nodes their full names, those names decide.
        expected = {domain_of(origin.node)} - {""} if origin.node else scheduler_domains
        if any(_same_domain(origin.domain, each) for each in expected):
            continue
        if expected and origin.node:
            yield origin, Exclusion(f"the scheduler's nodes are not in {_printable(origin.domain)}", certain=True)
        else:
            undecided.append(origin)
    all_domains = {each.domain for each in undecided}
    if any(not each.node for each in undecided):
        all_domains |= scheduler_domains
    own = {each.domain for each in undecided if _has_own_label(each, workload)}
    own = own or {domain for domain in all_domains if (workload.cluster or "").lower() in domain.split(".")}
    without_domain = {(each.group, each.node) for each in origins if not each.domain}
    fix = "set node_domains to the domains of this cluster's hosts"
    for origin in undecided:
        if any(_same_domain(origin.domain, each) for each in own):
            continue
        if own:
            reason = f"hosts in {_printable(origin.domain)}; if they are ours, set node_domains"
            yield origin, Exclusion(reason, certain=True)
        elif not all(_same_domain(origin.domain, each) for each in all_domains):
            shown = listed([_printable(domain) for domain in sorted(all_domains)])
            yield origin, Exclusion(f"hosts are in {shown}; {fix}", certain=False)
        elif (origin.group, origin.node) in without_domain:
            reason = f"hosts are named with and without {_printable(origin.domain)}; {fix}, or to [] if they have none"
            yield origin, Exclusion(reason, certain=False)


def _same_domain(one: str, other: str) -> bool:
    """Whether one domain begins with the other. A host may log only the first parts of its domain."""
    return f"{one}.".startswith(f"{other}.") or f"{other}.".startswith(f"{one}.")


def _printable(value: str) -> str:
    return shorten(printable(value), 80)
