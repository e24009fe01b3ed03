"""Xid 13 and 31 across a cluster: which of them say anything against a GPU."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, Usage
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE
from gpu_attribution.rules.parsers.history import XidBaseRate

# A program that raised it on so many other GPUs would raise it on any.
_ROAMS = 2
_FEWEST_GPUS_OF_A_NODE = 4


class ProgramFaults:
    def __init__(self, events: Iterable[StoredDeviceEvent], slots: GpuSlots) -> None:
        """Oldest first."""
        self.of_gpu: defaultdict[str, list[StoredDeviceEvent]] = defaultdict(list)
        self._gpus_of: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        self._pairs: defaultdict[str, dict[tuple[str, str], str | None]] = defaultdict(dict)
        for event in (each for each in events if each.kind == "program" and each.own):
            key = slots.key(event)
            self._gpus_of[event.name, event.user_name].add(key)
            if event.spread == 1 and (event.unit or event.name != "xid-13"):
                self.of_gpu[key].append(event)
                self._pairs[event.name][key, event.user_name] = event.address
        self._in_slot = {name: Counter(pairs.values()) for name, pairs in self._pairs.items()}

    def telling(self, key: str) -> list[StoredDeviceEvent]:
        """Those whose user is known, and does not keep raising it on other GPUs."""
        events = self.of_gpu.get(key, [])
        # Two jobs that share a node both find one line, and nothing says whose it is.
        shared = {
            each
            for one, other in pairwise(events)
            if other.time - one.time <= BURST_SILENCE and one.user_name != other.user_name
            for each in (one, other)
        }
        return [e for e in events if e.user_name and e not in shared and not self._roams(e.name, e.user_name, key)]

    def background(self, name: str, key: str, address: str | None, share: float, user: str = "") -> XidBaseRate:
        """`share` is the part of the cluster's work that the GPU's node did."""
        here = {each.user_name: each.address for each in self.of_gpu.get(key, ()) if each.name == name}
        elsewhere = len(self._pairs[name]) - len(here)
        # Programs favour a node's first GPU.
        same_slot = self._in_slot.get(name, Counter())[address] - sum(each == address for each in here.values())
        expected = share * max(same_slot, elsewhere / _FEWEST_GPUS_OF_A_NODE)
        roams = self._roams(name, user, key)
        return XidBaseRate(name=name, elsewhere=elsewhere, expected=round(expected, 6), own_user_roams=roams)

    def _roams(self, name: str, user: str, key: str) -> bool:
        gpus = self._gpus_of.get((name, user), ())
        return len(gpus) - (key in gpus) >= _ROAMS


def total_of(nodes: Mapping[str, Usage]) -> Usage:
    return Usage(*map(sum, zip(*nodes.values(), strict=True)))


def share_of(use: Usage, total: Usage) -> float:
    """By jobs or by hours, whichever is more."""
    return max(max(use.jobs, 1) / max(total.jobs, 1), use.seconds / max(total.seconds, 1))
