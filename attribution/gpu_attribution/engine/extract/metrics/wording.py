"""Puts the labels and the move of a series into words."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from gpu_attribution.engine.extract.metrics.device_series import Sighting
from gpu_attribution.engine.model.ruleset import Metric
from gpu_attribution.engine.text.wording import shorten

LABEL_IN_TEMPLATE = re.compile(r"\{(\w+)\}")
_LONGEST_LABEL = 100


def fields_of(metric: Metric, labels: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, templates in metric.fields.items():
        for template in templates:
            if all(map(labels.get, LABEL_IN_TEMPLATE.findall(template))):
                found[name] = LABEL_IN_TEMPLATE.sub(lambda at: labels[at[1]][:_LONGEST_LABEL], template)
                break
    return found


def describe(metric: Metric, sighting: Sighting) -> str:
    move, labels = sighting.move, sighting.piece.labels

    def shown(value: float) -> str:
        if metric.kind == "start_time":
            return _moment(value)
        return "absent" if math.isnan(value) else hex(int(value)) if metric.bits else as_text(value)

    if move.before is None:
        change = f"was already {shown(move.after.value)} at {_moment(move.after.time)}"
    else:
        change = f"went from {shown(move.before.value)} to {shown(move.after.value)}"
        change += f" between {_moment(move.before.time)} and {_moment(move.after.time)}"
    used = {*metric.node_labels, *LABEL_IN_TEMPLATE.findall("".join(map("".join, metric.fields.values())))}
    pairs = ", ".join(f'{name}="{shorten(labels[name], _LONGEST_LABEL)}"' for name in sorted(used & labels.keys()))
    return f"{labels['__name__']} {change} {{{pairs}}}"


def as_text(value: float) -> str:
    return f"{value:.15g}"


def _moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"
