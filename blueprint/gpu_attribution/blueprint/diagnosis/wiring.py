"""Builds the connectors that the configuration asks for. Each is imported only if it is used."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from gpu_attribution.blueprint.collectors.local.job_files import JobFiles
from gpu_attribution.blueprint.collectors.local.node_files import NodeFiles
from gpu_attribution.blueprint.collectors.pod_logs import POD_LOGS, PodLogs
from gpu_attribution.blueprint.collectors.runner import Collectors
from gpu_attribution.blueprint.core.backend import RetrySettings
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.core.connectors import Collector, Output, Scheduler
from gpu_attribution.blueprint.core.errors import ConfigError
from gpu_attribution.blueprint.core.settings.backends import KUEUE, KueueSettings
from gpu_attribution.blueprint.outputs.jsonl import JsonLines
from gpu_attribution.blueprint.schedulers.routing import Schedulers, may_use_kueue, swept_schedulers
from gpu_attribution.blueprint.schedulers.slurm.scheduler import Slurm
from gpu_attribution.engine.correlate.ruleset import Ruleset

# Names that coverage already uses.
_TAKEN = (
    *("job_files", "node_files", "loki", "prometheus", "store", "engine"),
    *("job_logs", "kernel_logs", "log_reach", "metrics", "files", "sacct", "sacctmgr", "kubernetes", KUEUE, POD_LOGS),
)


def scheduler_of(config: Config) -> Schedulers:
    if config.scheduler == "slurm" or "slurm" in swept_schedulers(config):
        return Schedulers(config, Slurm(config.slurm))
    if config.scheduler == KUEUE:
        return Schedulers(config, None)
    scheduler: Scheduler = _from_entry_point(
        "schedulers", config.scheduler, config.schedulers.get(config.scheduler, {})
    )
    return Schedulers(config, scheduler)


def collectors_of(config: Config, ruleset: Ruleset) -> Collectors:
    found: dict[str, tuple[Collector, RetrySettings]] = {"job_files": (JobFiles(config.files, ruleset), config.files)}
    if config.files.node_logs:
        found["node_files"] = NodeFiles(config.files, ruleset, config.node_domains), config.files
    if may_use_kueue(config):
        kueue = config.kueue or KueueSettings()
        in_loki = bool(config.loki and any(stream.pod_label for stream in config.loki.streams))
        found[POD_LOGS] = PodLogs(kueue, loki_has_pods=in_loki), kueue
    if config.loki:
        from gpu_attribution.blueprint.collectors.loki.collector import LokiCollector

        found["loki"] = LokiCollector(config.loki, ruleset, config.node_domains), config.loki
    if config.prometheus:
        from gpu_attribution.blueprint.collectors.prometheus.collector import PrometheusCollector

        found["prometheus"] = PrometheusCollector(config.prometheus, config.node_domains), config.prometheus
    for name, settings in config.collectors.items():
        if name in _TAKEN:
            raise ConfigError(f"collectors.{name}: that name is taken; built-in collectors have tables of their own")
        found[name] = _from_entry_point("collectors", name, settings.model_extra or {}), settings
    return found


def serves(collector: str, scheduler: str | None, config: Config) -> bool:
    """Whether a collector has anything to look for in a scheduler's jobs."""
    if scheduler == KUEUE:
        return collector != "job_files" or bool(config.files.job_logs)
    return collector != POD_LOGS


def outputs_of(config: Config) -> dict[str, Output]:
    found: dict[str, Output] = {}
    if config.outputs.jsonl:
        found["jsonl"] = JsonLines(config.outputs.jsonl.path)
    if config.outputs.loki:
        from gpu_attribution.blueprint.outputs.loki import LokiOutput

        found["loki"] = LokiOutput(config.outputs.loki)
    own = config.outputs.model_extra or {}
    return found | {name: _from_entry_point("outputs", name, settings) for name, settings in own.items()}


def _from_entry_point(table: str, name: str, settings: Mapping[str, Any]) -> Any:
    group = f"gpu_attribution.{table}"
    offered = entry_points(group=group)
    if name not in offered.names:
        others = f", but {', '.join(sorted(offered.names))}" if offered.names else ""
        raise ConfigError(f"{table}.{name}: no installed package has that entry point in {group}{others}")
    try:
        return offered[name].load()(**settings)
    except Exception as error:
        raise ConfigError(f"{table}.{name}: {type(error).__name__}: {error}") from error
