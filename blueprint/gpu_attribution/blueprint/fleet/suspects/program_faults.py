"""Decides which of the Xids that programs usually cause, such as a bad address, count against a GPU."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from gpu_attribution.blueprint.fleet.suspects.records import GpuSlots
from gpu_attribution.blueprint.store.history.reading import StoredDeviceEvent, Usage
from gpu_attribution.rules.correlation.bursts import BURST_SILENCE
from gpu_attribution.rules.parsers.decoders.tables import xid_names
from gpu_attribution.rules.parsers.history import XidBaseRate

# A low estimate makes each GPU's expected share of the errors high, which errs in the GPU's favour.
MIN_GPUS_PER_NODE = 4
# A program that raised an Xid on this many other GPUs would raise it on any.
_MIN_OTHER_GPUS = 2


class ProgramFaults:
    """The events of the kind `program` in a cluster, by GPU and by user."""

    def __init__(self, events: Iterable[StoredDeviceEvent], slots: GpuSlots, usage: Mapping[str, Usage]) -> None:
        """The events must come oldest first. `usage` is by node."""
        # The events that only one GPU of their job reported, by the key of that GPU.
        self.of_gpu: defaultdict[str, list[StoredDeviceEvent]] = defaultdict(list)
        # By Xid and user, the GPUs on which it was raised.
        self._gpus_of: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        # By Xid, the address of each pair of a GPU and a user in `of_gpu`.
        self._pairs: defaultdict[str, dict[tuple[str, str], str | None]] = defaultdict(dict)
        need_one_unit = xid_names("by_user_and_unit")
        for event in events:
            if event.kind != "program" or not event.own:
                continue
            key = slots.key(event)
            self._gpus_of[event.name, event.user_name].add(key)
            if event.spread == 1 and (event.unit or event.name not in need_one_unit):
                self.of_gpu[key].append(event)
                self._pairs[event.name][key, event.user_name] = event.address
        self._pairs_at_address = {name: Counter(pairs.values()) for name, pairs in self._pairs.items()}
        self._usage = usage
        self._total_usage = Usage(*map(sum, zip(*usage.values(), strict=True)))

    def against_gpu(self, key: str) -> list[StoredDeviceEvent]:
        """A GPU's events whose user is known, and does not keep raising the same Xid on other GPUs."""
        events = self.of_gpu.get(key, [])
        # Two jobs that share a node both find the same line, and nothing says which of them caused it.
        shared: set[StoredDeviceEvent] = set()
        for earlier, later in pairwise(events):
            if later.time - earlier.time <= BURST_SILENCE and earlier.user_name != later.user_name:
                shared |= {earlier, later}
        attributable = [each for each in events if each.user_name and each not in shared]
        return [each for each in attributable if not self._raises_it_elsewhere(each.name, each.user_name, key)]

    def base_rate(self, name: str, key: str, node: str, address: str | None, user: str = "") -> XidBaseRate:
        """How common an Xid is on the other GPUs, and so how many users would meet it on this one by chance."""
        addresses_here = {each.user_name: each.address for each in self.of_gpu.get(key, ()) if each.name == name}
        elsewhere = len(self._pairs[name]) - len(addresses_here)
        # Programs favour a node's first GPU, so the same slot of other nodes may be the fairer comparison.
        in_same_slot = self._pairs_at_address.get(name, Counter())[address]
        in_same_slot -= sum(each == address for each in addresses_here.values())
        expected = self._share_of_work(node) * max(in_same_slot, elsewhere / MIN_GPUS_PER_NODE)
        roams = self._raises_it_elsewhere(name, user, key)
        return XidBaseRate(name=name, elsewhere=elsewhere, expected=round(expected, 6), own_user_roams=roams)

    def _share_of_work(self, node: str) -> float:
        """A node's share of the cluster's jobs or of its hours, whichever is larger."""
        usage, total = self._usage.get(node, Usage()), self._total_usage
        return max(max(usage.jobs, 1) / max(total.jobs, 1), usage.seconds / max(total.seconds, 1))

    def _raises_it_elsewhere(self, name: str, user: str, key: str) -> bool:
        gpus = self._gpus_of.get((name, user), ())
        return len(gpus) - (key in gpus) >= _MIN_OTHER_GPUS
