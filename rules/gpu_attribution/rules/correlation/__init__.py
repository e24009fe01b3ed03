"""The general rules. Within a phase they run in the order in which they are listed and written."""

from gpu_attribution.engine.correlate.rulings import Rule
from gpu_attribution.rules.correlation import (
    awaited,
    blame,
    bursts,
    clocks,
    depth,
    launchers,
    lost_gpus,
    neighbours,
    peers,
    ranking,
    recovery,
    reprints,
    scope,
    shared_logs,
    success,
    teardown,
    victims,
)
from gpu_attribution.rules.domains import hangs, kubernetes, megatron, metric_rivals, metric_times, nvlink

_MODULES = (
    scope,
    clocks,
    neighbours,
    recovery,
    kubernetes,
    success,
    reprints,
    teardown,
    metric_times,
    metric_rivals,
    bursts,
    nvlink,
    launchers,
    hangs,
    megatron,
    victims,
    peers,
    awaited,
    depth,
    ranking,
    lost_gpus,
    blame,
    shared_logs,
)

RULES = tuple(value for module in _MODULES for value in vars(module).values() if isinstance(value, Rule))
