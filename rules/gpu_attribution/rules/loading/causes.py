"""The defaults of a cause's attributes, and the lookup of a cause that a stored diagnosis names."""

from collections.abc import Mapping
from typing import Any, get_args

from gpu_attribution.engine.model.definitions import Cause, Component
from gpu_attribution.engine.model.diagnosis import SubDomain

# A site's copy of a built-in cause keeps the built-in value of each of these keys that it leaves out.
INHERITED_KEYS = (
    "component",
    "kind",
    "hardware_only",
    "may_be_shared",
    "may_be_node_fault",
    "may_be_fabric_fault",
    "may_hide_fault",
    "repair",
)

# A program cannot break these, so all of their causes are `hardware_only` by default.
_HARDWARE_ONLY_COMPONENTS = ("nvlink", "network")
# A failure that these own concerns one job alone.
_UNSHARED_SUB_DOMAINS = ("application", "scheduler", "none")


def default_attributes(table: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that follow from the other keys of a [[cause]] table."""
    prefix = str(table.get("id")).partition(".")[0]
    component = table.get("component", prefix if prefix in get_args(Component) else "other")
    may_be_the_node = bool(table.get("blames_node") or table.get("may_be_node_fault"))
    return {
        "component": component,
        "hardware_only": component in _HARDWARE_ONLY_COMPONENTS,
        "may_be_fabric_fault": component == "network" and table.get("sub_domain") == "hardware",
        "may_be_shared": may_be_the_node or table.get("sub_domain") not in _UNSHARED_SUB_DOMAINS,
    }


def find_cause(causes: Mapping[str, Cause], cause_id: str, sub_domain: SubDomain = "unattributed") -> Cause:
    """The cause with this id. One that the rules no longer define gets the default attributes for its id."""
    if cause_id in causes:
        return causes[cause_id]
    table: dict[str, Any] = {"id": cause_id, "title": cause_id, "sub_domain": sub_domain}
    return Cause(**table, **default_attributes(table), restart="unknown", action="none", advice="")
