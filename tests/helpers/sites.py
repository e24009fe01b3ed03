"""A site to test the service on: a configuration, a store, and the ways to call them."""

import json
import os
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx
import tomli_w
from fastapi.testclient import TestClient
from sqlalchemy import MetaData

from gpu_attribution.api.app import create_app
from gpu_attribution.blueprint.core.config import load_config
from gpu_attribution.blueprint.core.records import Filters
from gpu_attribution.blueprint.diagnosis.lookup import Lookup
from gpu_attribution.blueprint.diagnosis.pipeline import Pipeline
from gpu_attribution.blueprint.runtime.service import Service
from gpu_attribution.blueprint.runtime.sweep import Sweep
from gpu_attribution.blueprint.store.database import Database
from gpu_attribution.blueprint.store.search import DiagnosisSearch
from gpu_attribution.dashboard.admission import PEER_UID
from helpers.command import PROGRAM, attribution
from helpers.servers.processes import free_port, running

OUT_OF_MEMORY = "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 8.00 GiB."
NO_MODULE = "ModuleNotFoundError: No module named 'apex'"


@cache
def _empty_store():
    """The file of a store that has had every migration. To copy it is much quicker than to run them for each test."""
    with tempfile.TemporaryDirectory() as folder:
        Database(f"sqlite:///{folder}/store.db").close()
        return Path(folder, "store.db").read_bytes()


class Site:
    def __init__(self, folder, database_url=None, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.path = folder, folder / "attribution.toml"
        self.settings = {"database_url": database_url or f"sqlite:///{folder}/store.db", "timezone": "UTC"}
        self._database = None
        self.configure(**settings)

    def configure(self, **settings):
        self.settings = {name: value for name, value in (self.settings | settings).items() if value is not None}
        self.path.write_text(tomli_w.dumps(json.loads(json.dumps(self.settings, default=str))))
        return self

    @property
    def database(self):
        self._create_store()
        self._database = self._database or Database(self.settings["database_url"])
        return self._database

    def service(self):
        return Service(Pipeline(load_config(self.path)), self.database)

    def answer(self, job, **lookup):
        service = self.service()
        return service.diagnose(
            service.pipeline.find(Lookup(job_id=job, **lookup)), refresh=lookup.get("refresh", False)
        )

    def diagnose(self, job, **lookup):
        return self.answer(job, **lookup).record.diagnosis

    def sweep(self, **options):
        return Sweep(self.service()).run(**options)

    def stored(self, **filters):
        search = DiagnosisSearch(self.database)
        return search.records_of(search.page(Filters(**filters), 10_000))

    def run(self, *arguments, **environment):
        return attribution(*arguments, env=self.environment() | environment)

    def environment(self):
        self._create_store()
        return os.environ | {"ATTRIBUTION_CONFIG": str(self.path)}

    def client(self, **options):
        return local_client(self.service(), **options)

    @contextmanager
    def serving(self):
        """The real command, on a real port."""
        port = free_port()
        (self.folder / "serve.log").touch(0o600)  # or a service that is killed leaves its token's file behind
        with (
            running(
                [PROGRAM, "serve", "--port", port], port, self.folder / "serve.log", env=self.environment()
            ) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
        ):
            client.process = process
            yield client

    def close(self):
        if self._database:
            self._database.close()

    def _create_store(self):
        file = self.folder / "store.db"
        if self.settings.get("database_url") == f"sqlite:///{file}" and not file.exists():
            file.touch(0o600)
            file.write_bytes(_empty_store())


def local_client(service, uid=None, **options):
    """In this process, as from a connection of that uid; by default the service's own."""
    client = TestClient(create_app(service), base_url="http://localhost", **options)
    client.app_state[PEER_UID] = os.geteuid() if uid is None else uid
    return client


def contents_of(database):
    """Every row of every table."""
    with database.reading() as connection:
        tables = MetaData()
        tables.reflect(connection)
        return {name: sorted(map(repr, connection.execute(table.select()))) for name, table in tables.tables.items()}


def coverage(diagnosis, collector):
    """The collector's own entry."""
    return next(entry for entry in diagnosis.coverage if entry.collector == collector and entry.source is None)


def errors(diagnosis):
    return " ".join(entry.error for entry in diagnosis.coverage if entry.error)


def quoted(diagnosis):
    return " ".join(each.text for symptom in diagnosis.symptoms for each in symptom.evidence)
