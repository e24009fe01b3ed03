"""Parses the output of `ibstat` and `ibstatus`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_ADAPTER = re.compile(r"CA '(.+)'")
_IBSTAT_PORT = re.compile(r"Port (\d+):")
_IBSTATUS_PORT = re.compile(r"Infiniband device '(.+)' port (\d+) status:")
_RATE = re.compile(r"\d{1,6}(?:\.\d+)?")
_STATE_NUMBER = re.compile(r"^\d+: ")


@dataclass(frozen=True, kw_only=True)
class Port:
    name: str
    state: str
    physical_state: str
    # The rate is in Gb/s, and means nothing while the port is down.
    rate: float
    layer: str
    model: str
    # An id that the ports of one card share.
    card: str
    subnet_manager: str
    heading: PrintoutLine
    state_line: PrintoutLine
    rate_line: PrintoutLine

    @property
    def active(self) -> bool:
        return self.state == "Active"


@dataclass(frozen=True)
class Ports:
    ports: tuple[Port, ...]


_Fields = dict[str, tuple[str, PrintoutLine]]


def _read(lines: Sequence[PrintoutLine]) -> Ports | None:
    adapter: _Fields = {}
    current = adapter
    found: dict[str, _Fields] = {}
    for line in lines:
        text = line.text.strip()
        if match := _ADAPTER.match(text):
            current = adapter = {"adapter": (match[1], line)}
        elif match := _IBSTATUS_PORT.match(text):
            current = found[f"{match[1]}:{match[2]}"] = {"adapter": (match[1], line)}
        elif (match := _IBSTAT_PORT.match(text)) and adapter:
            current = found[f"{adapter['adapter'][0]}:{match[1]}"] = dict(adapter)
        else:
            name, _, value = text.partition(":")
            current[name.lower().replace("_", " ")] = _STATE_NUMBER.sub("", value.strip()), line
    ports = tuple(_make_port(name, values) for name, values in found.items() if "state" in values and "rate" in values)
    return Ports(ports) if ports else None


def _make_port(name: str, values: _Fields) -> Port:
    def value(*keys: str) -> str:
        return next((values[key][0] for key in keys if key in values), "")

    rate = _RATE.match(value("rate"))
    return Port(
        name=name,
        state=value("state").capitalize(),
        physical_state=value("physical state", "phys state"),
        rate=float(rate[0]) if rate else 0,
        layer=value("link layer") or "InfiniBand",
        model=value("ca type"),
        card=value("system image guid") or value("adapter"),
        subnet_manager=value("sm lid"),
        heading=values["adapter"][1],
        state_line=values["state"][1],
        rate_line=values["rate"][1],
    )


READER = PrintoutReader(
    name="ibstat",
    triggers=(r"CA.{1,2}'\w{1,32}'", "Infiniband device '"),
    opens=r"(?P<unit>CA '\w+'$|Infiniband device '\w+' port \d+)",
    holds=(
        r"(?i:CA type|Number of ports|(?:Firm|Hard)ware version|(?:Node|System image|Port) GUID|Port \d+|State|Rate"
        r"|Phys(?:ical)? state|(?:Base|SM) lid|LMC|Capability mask|Link[ _]layer|default gid):"
    ),
    read=_read,
    replaces=("ib-port-not-active",),
)
