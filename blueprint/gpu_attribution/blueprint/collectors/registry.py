"""The table of built-in collectors, and the building of the collectors that a configuration turns on."""

from pkgutil import resolve_name
from typing import Any

from gpu_attribution.blueprint.collectors.runner import Collectors
from gpu_attribution.blueprint.core.config import Config, build_connector, find_plugin
from gpu_attribution.blueprint.core.errors import ConfigError
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.schedulers.routing import kueue_settings
from gpu_attribution.engine.correlate.ruleset import Ruleset

# Each collector's "module:Class" in this package. A module is imported only if its collector is turned on.
# A new one needs only a line here: like a plug-in, it is turned on by a [collectors.NAME] table.
BUILT_IN = {
    "job_files": "local.job_files:JobFiles",
    "node_files": "local.node_files:NodeFiles",
    "pod_logs": "pod_logs:PodLogs",
    "loki": "loki.collector:LokiCollector",
    "prometheus": "prometheus.collector:PrometheusCollector",
}

# A diagnosis's coverage uses these names for entries that come from no collector.
_RESERVED_NAMES = (
    *("job_logs", "kernel_logs", "log_reach", "metrics", "files"),
    *("store", "engine", "sacct", "sacctmgr", "kubernetes", KUEUE),
)


def build_collectors(config: Config, ruleset: Ruleset) -> Collectors:
    # These collectors have top-level tables. Their first argument is the table, or None if they are off.
    arguments: dict[str, tuple[Any, ...]] = {
        "job_files": (config.files, ruleset),
        "node_files": (config.files if config.files.node_logs else None, ruleset, config.node_domains),
        "pod_logs": (kueue_settings(config), config.loki),
        "loki": (config.loki, ruleset, config.node_domains),
        "prometheus": (config.prometheus, config.node_domains),
    }
    collectors = {}
    for name, (settings, *rest) in arguments.items():
        if settings:
            collectors[name] = resolve_name(f"{__package__}.{BUILT_IN[name]}")(settings, *rest), settings

    for name, table in config.collectors.items():
        if name in _RESERVED_NAMES or name in arguments:
            raise ConfigError(f"collectors.{name}: that name is taken; built-in collectors have tables of their own")
        path = f"{__package__}.{BUILT_IN[name]}" if name in BUILT_IN else find_plugin("collectors", name)
        collectors[name] = build_connector(f"collectors.{name}", path, table.model_extra or {}), table
    return collectors
