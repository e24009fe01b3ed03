"""Builds the outputs that a configuration turns on."""

from gpu_attribution.blueprint.core.config import Config, build_connector, find_plugin
from gpu_attribution.blueprint.core.connectors import Output
from gpu_attribution.blueprint.outputs.jsonl import JsonLines


def build_outputs(config: Config) -> dict[str, Output]:
    outputs: dict[str, Output] = {}
    if config.outputs.jsonl:
        outputs["jsonl"] = JsonLines(config.outputs.jsonl.path)
    if config.outputs.loki:
        from gpu_attribution.blueprint.outputs.loki import LokiOutput  # imports httpx, which is slow

        outputs["loki"] = LokiOutput(config.outputs.loki)
    for name, table in (config.outputs.model_extra or {}).items():
        outputs[name] = build_connector(f"outputs.{name}", find_plugin("outputs", name), table)
    return outputs
