"""The table of built-in collectors, and the building of the collectors that a configuration turns on."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import NamedTuple

from gpu_attribution.blueprint.collectors.runner import Collectors
from gpu_attribution.blueprint.core.backend import RetrySettings
from gpu_attribution.blueprint.core.config import Config, build_connector, find_plugin
from gpu_attribution.blueprint.core.connectors import Collector
from gpu_attribution.blueprint.core.errors import ConfigError
from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.schedulers.routing import kueue_settings
from gpu_attribution.engine.correlate.ruleset import Ruleset


class BuiltInCollector(NamedTuple):
    # "module:Class" in this package. The module is imported only if the collector is turned on.
    path: str
    # Set only for a collector with a top-level table of its own, such as [loki]: returns the table, or None to turn
    # the collector off. Its class is then built by `from_config(config, ruleset)`. Any other collector is turned on
    # and built like a plug-in, by a [collectors.NAME] table whose keys become its keyword arguments.
    own_table: Callable[[Config], RetrySettings | None] | None = None


BUILT_IN = {
    "job_files": BuiltInCollector("local.job_files:JobFiles", lambda config: config.files),
    "node_files": BuiltInCollector(
        "local.node_files:NodeFiles", lambda config: config.files if config.files.node_logs else None
    ),
    "pod_logs": BuiltInCollector("pod_logs:PodLogs", kueue_settings),
    "loki": BuiltInCollector("loki.collector:LokiCollector", lambda config: config.loki),
    "prometheus": BuiltInCollector("prometheus.collector:PrometheusCollector", lambda config: config.prometheus),
}

# A diagnosis's coverage uses these names for entries that come from no collector.
_RESERVED_NAMES = (
    *("job_logs", "kernel_logs", "log_reach", "metrics", "files"),
    *("store", "engine", "sacct", "sacctmgr", "kubernetes", KUEUE),
)


def build_collectors(config: Config, ruleset: Ruleset) -> Collectors:
    collectors: dict[str, tuple[Collector, RetrySettings]] = {}
    for name, (path, own_table) in BUILT_IN.items():
        if own_table and (settings := own_table(config)):
            collectors[name] = resolve_name(f"{__package__}.{path}").from_config(config, ruleset), settings

    for name, table in config.collectors.items():
        built_in = BUILT_IN.get(name)
        if name in _RESERVED_NAMES or (built_in and built_in.own_table):
            raise ConfigError(f"collectors.{name}: that name is taken; built-in collectors have tables of their own")
        path = f"{__package__}.{built_in.path}" if built_in else find_plugin("collectors", name)
        collectors[name] = build_connector(f"collectors.{name}", path, table.model_extra or {}), table
    return collectors
