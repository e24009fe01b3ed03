"""Assembles the ruleset: what is built in, then what a site adds, replaces or disables."""

import json
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import platformdirs

from gpu_attribution import engine
from gpu_attribution.engine import cache
from gpu_attribution.engine.correlate.ruleset import Review, Rule, Ruleset
from gpu_attribution.engine.errors import RuleError
from gpu_attribution.engine.model.definitions import Cause, Metric, Signature
from gpu_attribution.rules.advice.commands import advise
from gpu_attribution.rules.order import REVIEWS, RULES
from gpu_attribution.rules.parsers import history
from gpu_attribution.rules.parsers.decoders import DECODERS
from gpu_attribution.rules.parsers.dumps.reader import FLIGHT_RECORDER
from gpu_attribution.rules.parsers.formats import ERROR_LIKE, FORMATS, NOT_AN_ERROR
from gpu_attribution.rules.parsers.last_write import LAST_WRITE_READER
from gpu_attribution.rules.parsers.prefixes import PREFIX_PARTS
from gpu_attribution.rules.parsers.report_forms import REPORT_FORMS
from gpu_attribution.rules.parsers.timestamps import TIME_READERS
from gpu_attribution.rules.parsers.tools import (
    capture_script,
    ibstat,
    nvidia_smi,
    perf_report,
    port_counters,
    turbostat,
)
from gpu_attribution.rules.parsers.tools.nccl import NCCL_TESTS_READER, TOPOLOGY_XML_READER
from gpu_attribution.rules.parsers.tools.nvidia_smi import NVLINK_STATUS_READER, TOPO_MATRIX_READER
from gpu_attribution.rules.parsers.topology import formats

BUILT_IN = Path(__file__).parent.parent
_ARTIFACT_READERS = (FLIGHT_RECORDER, LAST_WRITE_READER, TOPOLOGY_XML_READER, history.READER, formats.READER)
_PRINTOUT_READERS = (
    capture_script.READER,
    nvidia_smi.GPU_QUERY_READER,
    NVLINK_STATUS_READER,
    TOPO_MATRIX_READER,
    ibstat.READER,
    port_counters.READER,
    turbostat.READER,
    perf_report.READER,
    NCCL_TESTS_READER,
)

Files = list[tuple[Path, bytes]]
T = TypeVar("T", Signature, Metric)


def load_ruleset(site_folders: Sequence[str | os.PathLike[str]] = ()) -> Ruleset:
    own = _read(BUILT_IN.rglob("*"), ".py", ".toml", ".csv")
    site = [file for folder in site_folders for file in _read(_listing(Path(folder)), ".py", ".toml")]
    engine_code = _read(Path(engine.__file__).parent.rglob("*"), ".py")
    digest = cache.digest(*(content for _, content in own + engine_code + site))
    folder = Path(os.environ.get("ATTRIBUTION_CACHE_DIR") or platformdirs.user_cache_dir("gpu-attribution"))

    toml = [(path, content) for path, content in own + site if path.suffix == ".toml"]
    signatures, metrics, causes, disabled = _definitions(toml, digest, folder)
    site_rules = [rule for path, content in site if path.suffix == ".py" for rule in _import_rules(path, content)]
    rules: dict[str, Rule | Review] = {each.name: each for each in RULES + REVIEWS + tuple(site_rules)}
    for name, file in disabled.items():
        if not (signatures.pop(name, None) or metrics.pop(name, None) or rules.pop(name, None)):
            hint = "; all codes come from one signature, so use a rule" if "xid-" in name else ""
            raise RuleError(f"{file}: cannot disable {name!r}: no signature or rule has that name{hint}")
    for signature in signatures.values():
        _check_references(signature, causes)
    for metric in metrics.values():
        _check_references(metric, causes)
        if metric.heartbeat and metric.heartbeat not in (*metrics, *disabled):
            raise RuleError(f"{metric.file}:{metric.line}: metric {metric.id}: unknown heartbeat {metric.heartbeat!r}")
    return Ruleset(
        digest=digest,
        causes=causes,
        signatures=tuple(signatures.values()),
        rules=tuple(sorted((each for each in rules.values() if isinstance(each, Rule)), key=lambda rule: rule.phase)),
        decoders=DECODERS,
        time_readers=TIME_READERS,
        prefix_parts=PREFIX_PARTS,
        report_forms=REPORT_FORMS,
        formats=FORMATS,
        error_like=ERROR_LIKE,
        not_an_error=NOT_AN_ERROR,
        advisor=advise,
        metrics=tuple(metrics.values()),
        artifact_readers=_ARTIFACT_READERS,
        printout_readers=_PRINTOUT_READERS,
        reviews=tuple(each for each in rules.values() if isinstance(each, Review)),
        cache_folder=folder,
    )


def _listing(folder: Path) -> list[Path]:
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith((".", "_"))]
    except OSError as error:
        raise RuleError(f"{folder}: cannot read the rules folder: {error.strerror}") from error
    return [file for path in paths for file in (_listing(path) if path.is_dir() else [path])]


def _read(paths: Iterable[Path], *suffixes: str) -> Files:
    try:
        return [(path, path.read_bytes()) for path in sorted(path for path in paths if path.suffix in suffixes)]
    except OSError as error:
        raise RuleError(f"{error.filename}: {error.strerror}") from error


def _definitions(
    files: Files, digest: str, folder: Path
) -> tuple[dict[str, Signature], dict[str, Metric], dict[str, Cause], dict[str, str]]:
    name = cache.digest(digest.encode(), *(os.fsencode(path) for path, _ in files)) + ".json"
    stored = cache.load(folder, name)
    if stored is None:
        stored = json.dumps(_parse(files), default=vars).encode()
        cache.store(folder, name, stored)
    signatures, metrics, causes, disabled = json.loads(stored, object_hook=_with_tuples)
    return (
        {values["id"]: Signature(**values) for values in signatures},
        {values["id"]: Metric(**values) for values in metrics},
        {values["id"]: Cause(**values) for values in causes},
        disabled,
    )


def _parse(files: Files) -> tuple[list[Signature], list[Metric], list[Cause], dict[str, str]]:
    from gpu_attribution.rules.loading.definitions import (
        read_definitions,  # slow to import, and not needed with a warm cache
    )

    signatures: dict[str, Signature] = {}
    metrics: dict[str, Metric] = {}
    causes: list[Cause] = []
    disabled: dict[str, str] = {}
    for path, content in files:
        found = read_definitions(path, content, from_site=BUILT_IN not in path.parents)
        _add(signatures, found.signatures, path)
        _add(metrics, found.metrics, path)
        causes += found.causes
        disabled |= dict.fromkeys(found.disabled, str(path))
    return list(signatures.values()), list(metrics.values()), causes, disabled


def _add(known: dict[str, T], definitions: list[T], path: Path) -> None:
    """A site may replace what is built in; any other repeat is a slip."""
    for new in definitions:
        earlier = known.get(new.id)
        if earlier and (BUILT_IN in path.parents or BUILT_IN not in Path(earlier.file).parents):
            kind = type(new).__name__.lower()
            raise RuleError(f"{path}:{new.line}: {kind} {new.id} is also at {earlier.file}:{earlier.line}")
        known[new.id] = new


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _import_rules(path: Path, source: bytes) -> list[Rule]:
    module = ModuleType(f"attribution_site_rules_{cache.digest(source)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise RuleError(f"{path}:{line}: {type(error).__name__}: {error}") from error
    return [value for value in vars(module).values() if isinstance(value, Rule)]


def _check_references(definition: Signature | Metric, causes: dict[str, Cause]) -> None:
    subject = f"{definition.file}:{definition.line}: {type(definition).__name__.lower()} {definition.id}"
    if definition.cause and definition.cause not in causes:
        raise RuleError(f"{subject}: unknown cause {definition.cause!r}; `attribution rules list` shows them all")
    if definition.decoder and definition.decoder not in DECODERS:
        raise RuleError(f"{subject}: unknown decoder {definition.decoder!r}")
