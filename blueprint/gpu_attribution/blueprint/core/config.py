"""The configuration: one TOML file, overridden by ATTRIBUTION_* variables. See docs/reference/configuration.md."""

import difflib
import logging
import os
import re
import tomllib
from collections.abc import Mapping
from datetime import timedelta
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from gpu_attribution.blueprint.core.backend import ZoneName
from gpu_attribution.blueprint.core.errors import ConfigError, first_problem
from gpu_attribution.blueprint.core.periods import Duration
from gpu_attribution.blueprint.core.settings import backends, service
from gpu_attribution.blueprint.core.settings.alerts import AlertSettings
from gpu_attribution.blueprint.core.settings.fleet import FleetSettings, HistorySettings, RackSettings
from gpu_attribution.blueprint.core.settings.loki import LokiSettings
from gpu_attribution.engine.text.reading import decode

log = logging.getLogger(__name__)


def _validate_domain(text: str) -> str:
    domain = text.strip().strip(".").lower()
    if not re.fullmatch(r"[\w-]+(?:\.[\w-]+)*", domain):
        raise ValueError("should be what follows a host's name, such as hpc.example.org")
    return domain


class Config(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ATTRIBUTION_", env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    database_url: SecretStr | None = None
    timezone: ZoneName | None = None
    rules: Annotated[tuple[Path, ...], NoDecode, BeforeValidator(service.as_list)] = ()
    # How long after a job's end its logs may still grow.
    settle: Duration = timedelta(minutes=2)
    # How long after a job's end to wait for a node's log that does not yet reach the failure.
    late_logs: Duration = timedelta(hours=2)
    # The domains of this cluster's hosts. Needed where other clusters' logs or metrics are stored with its own.
    node_domains: tuple[Annotated[str, AfterValidator(_validate_domain)], ...] | None = None
    scan_timeout: Duration = timedelta(minutes=5)
    scheduler: str = "slurm"
    slurm: backends.SlurmSettings = backends.SlurmSettings()
    kueue: backends.KueueSettings | None = None
    files: backends.FileSettings = backends.FileSettings()
    loki: LokiSettings | None = None
    prometheus: backends.PrometheusSettings | None = None
    engine: backends.EngineSettings | None = None
    server: service.ServerSettings = service.ServerSettings()
    sweep: service.SweepSettings = service.SweepSettings()
    workers: service.WorkerSettings = service.WorkerSettings()
    retention: service.RetentionSettings = service.RetentionSettings()
    fleet: FleetSettings = FleetSettings()
    history: HistorySettings = HistorySettings()
    racks: RackSettings = RackSettings()
    advice: service.AdviceSettings = service.AdviceSettings()
    outputs: backends.OutputSettings = backends.OutputSettings()
    alerts: AlertSettings = AlertSettings()
    hook: service.HookSettings = service.HookSettings()
    schedulers: dict[str, dict[str, Any]] = {}
    collectors: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")], backends.CollectorSettings] = {}

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[PydanticBaseSettingsSource, ...]:
        """Makes variables override the file, whose values are passed as arguments."""
        return sources["env_settings"], sources["init_settings"]

    def database(self) -> str:
        """The database's URL; by default, a SQLite file in the user's data folder."""
        default = platformdirs.user_data_path("gpu-attribution") / "attribution.db"
        return self.database_url.get_secret_value() if self.database_url else f"sqlite:///{default}"

    def zone(self) -> str:
        """The configured zone, or else this host's, which the cluster's nodes mostly share."""
        if self.timezone:
            return self.timezone
        import tzlocal

        try:
            return tzlocal.get_localzone_name() or "UTC"
        except (LookupError, ValueError, OSError):
            return "UTC"


def load_config(path: Path | None = None) -> Config:
    _warn_of_misspelt_variables()
    file = path or os.environ.get("ATTRIBUTION_CONFIG")
    try:
        values = tomllib.loads(decode(Path(file).read_bytes())) if file else {}
        # BaseSettings would take it as an option
        if private := next((key for key in values if key.startswith("_")), None):
            raise ConfigError(f"{file}: {private}: unknown key")
        return Config(**values)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file}: not valid TOML: {error}") from error
    except ValidationError as error:
        places = _name_sources(file, f"ATTRIBUTION_{error.errors()[0]['loc'][0]}")
        raise ConfigError(f"{places}: {first_problem(error)}") from None
    except SettingsError as error:
        raise ConfigError(f"{_name_sources(file, 'ATTRIBUTION_')}: {error}") from None


def _name_sources(file: Path | str | None, prefix: str) -> str:
    """Names the file and the variables that a bad value may have come from."""
    variables = [name for name in os.environ if name.upper().startswith(prefix.upper())]
    return " or ".join([str(file), *variables] if file else variables)


def _warn_of_misspelt_variables() -> None:
    """Only warns, because Kubernetes sets variables such as ATTRIBUTION_PORT for a Service so named."""
    known = [*map(str.upper, Config.model_fields), "CONFIG", "CACHE_DIR"]
    for name in (name.removeprefix("ATTRIBUTION_") for name in os.environ if name.startswith("ATTRIBUTION_")):
        table = name.partition("__")[0]
        if table in known:
            continue
        with_double_underscore = [f"{key}_{name[len(key) :]}" for key in known if name.startswith(f"{key}_")]
        if meant := with_double_underscore or difflib.get_close_matches(table, known, 1, 0.8):
            log.warning("ATTRIBUTION_%s is not a setting; did you mean ATTRIBUTION_%s?", name, meant[0])


def find_plugin(table: str, name: str) -> str:
    """Returns the "module:Class" that an installed package offers for [TABLE.NAME], by its entry point."""
    group = f"gpu_attribution.{table}"
    offered = entry_points(group=group)
    if name not in offered.names:
        others = f", but {', '.join(sorted(offered.names))}" if offered.names else ""
        raise ConfigError(f"{table}.{name}: no installed package has that entry point in {group}{others}")
    return f"{offered[name].module}:{offered[name].attr}"


def build_connector(table: str, path: str, arguments: Mapping[str, Any]) -> Any:
    """Imports the class at "module:Class", and calls it with the keys of its table."""
    try:
        return resolve_name(path)(**arguments)
    except Exception as error:  # a site's code may raise anything
        raise ConfigError(f"{table}: {type(error).__name__}: {error}") from error
