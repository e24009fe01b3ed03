"""Who is calling the service, and which jobs they may see."""

from dataclasses import dataclass

from gpu_attribution.blueprint.core.settings.backends import KUEUE
from gpu_attribution.blueprint.core.settings.service import ServerSettings
from gpu_attribution.engine import Workload


@dataclass(frozen=True, kw_only=True)
class Caller:
    """An operator, who sees every job, or a user, who sees their own and their namespaces'."""

    # None for a shared token, for root and the service's own account, and on a service without authentication.
    name: str | None = None
    is_operator: bool = False
    may_write: bool = True
    namespaces: tuple[str, ...] = ()

    def may_see(self, workload: Workload) -> bool:
        if self.is_operator:
            return True
        if workload.scheduler == KUEUE:
            return workload.account in self.namespaces
        return workload.user is not None and workload.user == self.name


OPERATOR = Caller(is_operator=True)
READER = Caller(is_operator=True, may_write=False)


def caller_named(name: str, settings: ServerSettings) -> Caller:
    """The caller with this user name, with the rights that the configuration gives them."""
    namespaces = tuple(namespace for namespace, users in settings.namespaces.items() if name in users)
    return Caller(name=name, is_operator=name in settings.operators, namespaces=namespaces)
