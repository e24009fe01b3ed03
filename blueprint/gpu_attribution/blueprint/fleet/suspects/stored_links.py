"""Weighs the readings of the NVLink counters that the store holds."""

from collections.abc import Iterator, Mapping

from sqlalchemy import Connection

from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.fleet.suspects import links
from gpu_attribution.blueprint.fleet.suspects.identity import GpuSlots, RepairTimes
from gpu_attribution.blueprint.fleet.suspects.model import MAX_JOBS_SHOWN, Detection
from gpu_attribution.blueprint.store.history import links as stored_links
from gpu_attribution.blueprint.store.history import reading, repairs

_MOST_LINKS = 200


def weak_links_in(
    connection: Connection, config: Config, until: int, cluster: str | None, racks: Mapping[str, str], notes: list[str]
) -> Iterator[Detection]:
    since = until - stored_links.LOOK_BACK_SECONDS
    read = {time: gpus for time, gpus in stored_links.readings(connection, since, until).items() if gpus}
    if len(times := list(read)) < links.FEWEST_READINGS:
        remedy = "the sweep reads them from Prometheus, once dcgm-exporter lists them"
        notes.append(
            "Less than a day of NVLink counters is known, so weak links show only in the logs of failed jobs; "
            + (f"{remedy}." if config.prometheus else "configure [prometheus].")
        )
        return
    recent = stored_links.counts(connection, links.recent_readings(times)[0], until)
    standing_out = links.find_noisy_links(recent, max(read.values()))
    wanted = sorted(link for link in standing_out if cluster in (None, link.cluster))[:_MOST_LINKS]
    if not wanted:
        return
    counts = stored_links.counts(connection, since, until, wanted)
    slots = GpuSlots(reading.gpu_placements(connection, since, until, {link.node for link in wanted}))
    repaired = RepairTimes(repairs.list_repairs(connection, since, until))
    for each in links.find_weak_links(standing_out, counts, times, racks, slots, repaired):
        suspect, first = each.suspect, links.recent_readings(times)[0]
        ran = reading.latest_attempts_on(
            connection, suspect.cluster or "", suspect.nodes[0], first, until, MAX_JOBS_SHOWN
        )
        yield each._replace(attempts=ran)
