"""A diagnosis's actions, arranged for its page."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpu_attribution.engine import Diagnosis
from gpu_attribution.engine.model.diagnosis import Action
from gpu_attribution.rules.advice.commands import safe_command
from gpu_attribution.rules.advice.repairs import REPAIR_LABELS

if TYPE_CHECKING:
    from gpu_attribution.blueprint.features.advice.current import CurrentAdvice


class Steps:
    def __init__(self, diagnosis: Diagnosis, current: Sequence["CurrentAdvice"]) -> None:
        self.now = {each.node: each for each in current}
        self.drains: list[Action] = []
        # The nodes, by why they are not to be drained.
        self.escalations: defaultdict[str, list[str]] = defaultdict(list)
        self.others: list[Action] = []
        self.ways_back: defaultdict[str | None, list[Action]] = defaultdict(list)
        for action in diagnosis.actions:
            advice = self.now.get(action.node or "")
            if action.kind in REPAIR_LABELS:
                if not (advice and advice.is_past):
                    self.ways_back[action.node].append(action)
            elif action.kind not in ("drain_node", "escalate"):
                self.others.append(action)
            elif (advice.status if advice else action.kind) == "escalate":
                self.escalations[advice.summary if advice else action.reason].append(action.node or "")
            else:
                self.drains.append(replace(action, command=safe_command(action, diagnosis.workload)))
