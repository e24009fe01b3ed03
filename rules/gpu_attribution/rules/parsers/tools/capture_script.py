"""Parses the capture script's header: where and when the script ran, and the job's environment there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_SERVICE = re.compile(r"service=(\d{1,5}) (\d{1,6}(?:\.\d+)?) (.+)")
_CPU_RANGE = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?")


class HostService(NamedTuple):
    name: str
    cpu: int
    # The load is in percent of one core.
    load: float
    line: PrintoutLine


@dataclass(frozen=True)
class Capture:
    """The header above the tools' output in one run of the script: its `name=value` lines, and the busy services."""

    values: Mapping[str, str]
    lines: Mapping[str, PrintoutLine]
    services: tuple[HostService, ...]

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if name.startswith("NCCL_")}

    def runs_job_on(self, cpu: int) -> bool:
        ranges = _CPU_RANGE.findall(self.values.get("job_cpus", ""))
        return any(int(low) <= cpu <= int(high or low) for low, high in ranges)


class EndOfCapture:
    """The line that ends a run of the script."""


def _read(lines: Sequence[PrintoutLine]) -> Capture | EndOfCapture:
    if "end of" in lines[0].text:
        return EndOfCapture()
    values, lines_by_name, services = {}, {}, []
    for line in lines[1:]:
        if match := _SERVICE.fullmatch(line.text.strip()):
            services.append(HostService(match[3], int(match[1]), float(match[2]), line))
        else:
            name, _, value = line.text.strip().partition("=")
            values[name], lines_by_name[name] = value, line
    return Capture(values, lines_by_name, tuple(services))


READER = PrintoutReader(
    name="capture_script",
    triggers=("attribution capture",),
    opens=r"(?P<unit>###) (?:end of )?attribution capture$",
    holds=r"date \d|(?:node|job|place|addresses|virtual_machine|job_cpus|(?:default_)?topology_file|service|NCCL_\w+)=",
    dated_by=r"^date ",
    read=_read,
)
