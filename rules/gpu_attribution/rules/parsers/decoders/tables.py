"""Reads the Xid, SXid and NVLink5 tables. data/tables/README.md describes their columns and sources."""

import csv
from collections.abc import Mapping
from functools import cache
from pathlib import Path

Row = Mapping[str, str]


@cache
def rows(table: str) -> tuple[Row, ...]:
    with (Path(__file__).parents[2] / "data" / "tables" / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return tuple(csv.DictReader(file))


@cache
def by_code(table: str) -> Mapping[int, Row]:
    return {int(row["code"]): row for row in rows(table)}


@cache
def xid_names(*history: str) -> frozenset[str]:
    """The event names, such as `xid-79`, of the Xids that have one of these values in the column `history`."""
    return frozenset(f"xid-{row['code']}" for row in rows("xid") if row["history"] in history)


def is_xid(name: str) -> bool:
    """Whether an event or a symptom with this name is an Xid."""
    return name.startswith("xid-")
