"""The handle by which the command line, the API and the dashboard refer to a store without touching it."""

from typing import TYPE_CHECKING, Self

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.features.access.credentials import Credentials
from gpu_attribution.blueprint.store.database import Database

if TYPE_CHECKING:
    from gpu_attribution.blueprint.runtime.service import Service


class Deployment:
    """A configuration and its store. Front ends pass it to views and operations, and never use `database`."""

    def __init__(self, config: Config, database: Database | None = None) -> None:
        self.config = config
        self._database = database

    @classmethod
    def of(cls, service: "Service") -> Self:
        """Shares the service's connections to the store."""
        return cls(service.config, service.database)

    @property
    def database(self) -> Database:
        """The store is opened on first use, so that a command that needs none creates none."""
        if self._database is None:
            self._database = Database(self.config.database())
        return self._database

    def credentials(self, startup_token: str | None) -> Credentials:
        return Credentials(self.config.server, self.database, startup_token)

    def check_store(self) -> None:
        """Raises StoreError if the database does not answer."""
        self.database.revision()
