"""The "Next" rows of a report: drains as they stand now, and each node's way back in one line."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from gpu_attribution.cli.render.terminal import Line
from gpu_attribution.engine import Workload
from gpu_attribution.engine.model.diagnosis import Action
from gpu_attribution.engine.text.hostlist import fold
from gpu_attribution.engine.text.wording import listed, printable
from gpu_attribution.rules.advice.commands import safe_command
from gpu_attribution.rules.advice.repairs import REPAIR_LABELS

if TYPE_CHECKING:
    from gpu_attribution.blueprint.features.advice.current import CurrentAdvice

Wrap = Callable[[str], list[Line]]


def rows(
    actions: Sequence[Action], workload: Workload, current: Sequence["CurrentAdvice"], wrap: Wrap
) -> Iterator[Line]:
    now = {each.node: each for each in current}
    escalated: defaultdict[str, list[str]] = defaultdict(list)
    for action in (each for each in actions if each.kind in ("drain_node", "escalate")):
        advice = now.get(action.node or "")
        if (advice.status if advice else action.kind) == "escalate":
            escalated[advice.summary if advice else action.reason].append(action.node or "")
        else:
            yield from _drain(action, workload, advice, wrap)
    for reason, nodes in escalated.items():
        yield from wrap(f"Escalate, and do not drain {fold(nodes)}. {reason}")
    for action in (each for each in actions if each.kind not in ("drain_node", "escalate", *REPAIR_LABELS)):
        yield from wrap(action.reason)
        if action.command:
            yield [("  " + printable(action.command), "bold")]
    for plan, nodes in _plans(actions, now).items():
        yield from wrap(f"Then on {listed(nodes)}: {plan} (commands in --json).")


def _drain(action: Action, workload: Workload, advice: "CurrentAdvice | None", wrap: Wrap) -> Iterator[Line]:
    if advice and advice.status != "drain":
        yield from wrap(advice.summary)
    elif command := safe_command(action, workload):
        yield [(f"Drain {action.node}:  ", ""), (printable(command), "bold")]
    else:
        yield from wrap("Drain the node that these lines came from; they do not name it.")


def _plans(actions: Sequence[Action], now: Mapping[str, "CurrentAdvice"]) -> dict[str, list[str]]:
    steps: defaultdict[str, list[str]] = defaultdict(list)
    for action in actions:
        advice = now.get(action.node or "")
        if action.kind in REPAIR_LABELS and action.kind != "return_node" and not (advice and advice.is_past):
            steps[action.node or "that node"].append(REPAIR_LABELS[action.kind])
    plans: defaultdict[str, list[str]] = defaultdict(list)
    for node, own in steps.items():
        plans[", ".join(own)].append(node)
    return plans


def states(current: Sequence["CurrentAdvice"]) -> list[str]:
    """Nodes in the same state share a row."""
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for each in current:
        alike[each.present.in_words].append(each.node)
    return [f"{fold(nodes)}: {state}" for state, nodes in alike.items()]
