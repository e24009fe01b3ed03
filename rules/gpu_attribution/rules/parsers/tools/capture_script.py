"""What the capture script says of itself: where and when it ran, and what the job is given there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_attribution.engine.model.artifacts import PrintoutLine, PrintoutReader

_SERVICE = re.compile(r"service=(\d{1,5}) (\d{1,6}(?:\.\d+)?) (.+)")
_CPUS = re.compile(r"(\d{1,5})(?:-(\d{1,5}))?")


class Service(NamedTuple):
    name: str
    cpu: int
    # In percent of one core.
    load: float
    line: PrintoutLine


@dataclass(frozen=True)
class Capture:
    """Stands above the printouts of one run of the script."""

    values: Mapping[str, str]
    lines: Mapping[str, PrintoutLine]
    services: tuple[Service, ...]

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if name.startswith("NCCL_")}

    def runs_job_on(self, cpu: int) -> bool:
        ranges = _CPUS.findall(self.values.get("job_cpus", ""))
        return any(int(low) <= cpu <= int(high or low) for low, high in ranges)


class EndOfCapture:
    pass


def _read(lines: Sequence[PrintoutLine]) -> Capture | EndOfCapture:
    if "end of" in lines[0].text:
        return EndOfCapture()
    values, places, services = {}, {}, []
    for line in lines[1:]:
        if match := _SERVICE.fullmatch(line.text.strip()):
            services.append(Service(match[3], int(match[1]), float(match[2]), line))
        else:
            name, _, value = line.text.strip().partition("=")
            values[name], places[name] = value, line
    return Capture(values, places, tuple(services))


READER = PrintoutReader(
    name="capture_script",
    triggers=("attribution capture",),
    opens=r"(?P<unit>###) (?:end of )?attribution capture$",
    holds=r"date \d|(?:node|job|place|virtual_machine|job_cpus|(?:default_)?topology_file|service|NCCL_\w+)=",
    dated_by=r"^date ",
    read=_read,
)
