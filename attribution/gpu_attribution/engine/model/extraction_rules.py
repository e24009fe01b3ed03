"""The part of a ruleset that extraction needs. `correlate.ruleset.Ruleset` adds the rules and reviews."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_attribution.engine.model.artifacts import ArtifactReader, PrintoutReader
from gpu_attribution.engine.model.definitions import Cause, Decoder, LogFormat, Metric, ReportForms, Signature
from gpu_attribution.engine.model.inputs import Platforms
from gpu_attribution.engine.text.prefix import PrefixPart, PrefixReader


@dataclass(frozen=True, kw_only=True)
class ExtractionRules:
    """Everything that turns logs, metrics and other files into events."""

    # A hash of the rules and of the engine's code. A diagnosis records it, and caches are keyed by it.
    digest: str
    causes: Mapping[str, Cause]
    signatures: tuple[Signature, ...]
    decoders: Mapping[str, Decoder]
    time_readers: tuple[PrefixReader, ...]
    prefix_parts: tuple[PrefixPart, ...]
    report_forms: ReportForms
    formats: tuple[LogFormat, ...]
    platforms: Platforms
    # Patterns for the words that make a lower-cased line look like an error, and for those that show it is not one.
    error_like: str
    not_an_error: str
    metrics: tuple[Metric, ...] = ()
    artifact_readers: tuple[ArtifactReader, ...] = ()
    printout_readers: tuple[PrintoutReader, ...] = ()
    cache_folder: Path | None = None
