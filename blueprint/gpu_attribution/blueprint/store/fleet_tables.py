"""The tables of node history and reliability figures. The notes in `tables` apply here too."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Float, ForeignKey, Index, Integer, Table, Text

from gpu_attribution.blueprint.store.tables import Id, metadata

# Sums over `attempts`, by the day on which they ended: for each node, and for each user, account and partition.
exposure = Table(
    "exposure",
    metadata,
    Column("day", BigInteger, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in ("cluster", "kind", "name")),
    # Subtractions have rows of their own. They are locked before `totals`, and additions after it, so that a new
    # diagnosis and a replaced one cannot deadlock.
    Column("withdrawn", Boolean, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in ("jobs", "seconds", "networked_seconds", "node_seconds")),
    sqlite_with_rowid=False,
)

# The attempts whose failure may be the hardware's, or shared with others.
failures = Table(
    "failures",
    metadata,
    Column("attempt_id", Id, ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    Column("cluster", Text, nullable=False),
    Column("time", BigInteger, nullable=False, index=True),
    # When the attempt started, and when its failure began.
    *(Column(name, BigInteger, nullable=False) for name in ("started", "onset")),
    # `family` is what the tasks of an array and the attempts of a job share.
    *(Column(name, Text, nullable=False) for name in ("family", "user_name", "account", "partition_name", "cause")),
    # Comma-separated lists: all its nodes, those at fault, and those where the failure began.
    *(Column(name, Text, nullable=False) for name in ("nodes", "blamed", "origins")),
    *(Column(name, Text) for name in ("address", "uuid")),
)

device_events = Table(
    "device_events",
    metadata,
    Column("attempt_id", Id, ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("cluster", "kind", "name", "node", "user_name", "summary")),
    *(Column(name, BigInteger, nullable=False) for name in ("time", "count")),
    Column("spread", Integer, nullable=False),
    Column("own", Boolean, nullable=False),
    Column("link", Integer),
    *(Column(name, Text) for name in ("address", "uuid", "serial", "unit", "detail", "port", "peer", "peer_gid")),
    *(Column(name, Text) for name in ("gpu_model", "driver_version")),
    Index(None, "kind", "time"),
    Index(None, "node", "time"),
    Index(None, "uuid"),
)

repairs = Table(
    "repairs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("cluster", Text, nullable=False),
    # A node or a switch.
    Column("name", Text, nullable=False),
    # A GPU's UUID or PCI address, or a port; empty for the whole node or switch.
    Column("part", Text, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("time", "recorded")),
    Column("note", Text),
    sqlite_autoincrement=True,
)

# From Prometheus: each stretch of time that was read, and in it the links whose counters rose.
link_readings = Table(
    "link_readings",
    metadata,
    Column("time", BigInteger, primary_key=True, autoincrement=False),
    Column("gpus", Integer, nullable=False),
)

link_counts = Table(
    "link_counts",
    metadata,
    Column("time", BigInteger, primary_key=True),
    # `cluster`, `address`, `uuid` and `link` are empty where the series do not say.
    *(Column(name, Text, primary_key=True) for name in ("cluster", "node", "address", "uuid", "link")),
    *(Column(name, Float, nullable=False) for name in ("errors", "recoveries")),
    sqlite_with_rowid=False,
)

# From Prometheus: which GPU was seen in which slot, so that a replacement is known before it has any error.
gpu_slots = Table(
    "gpu_slots",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("node", "address", "cluster")),
    Column("uuid", Text, nullable=False),
    Column("time", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

# `last_N` is the GPU-seconds in the last N seconds of work of attempts that were cut short and logged no checkpoint.
# Whatever checkpoint interval is assumed later, their loss can be read off these.
LAST_SECONDS = tuple(600 * 2**power for power in range(7))
MEASURES = (
    *("jobs", "interruptions", "infrastructure", "unknown", "recovered", "job_seconds", "node_seconds"),
    # GPU-seconds: in all, of attempts that dated their checkpoints, and of those that timed them.
    *("gpu_seconds", "measured", "timed"),
    # GPU-seconds that were not productive, and all that interrupted attempts held.
    *("startup", "saving", "recovering", "lost", "held"),
    # Timed saves, each counted once for every GPU that waited.
    "saves",
    *(f"last_{seconds}" for seconds in LAST_SECONDS),
)

# What each attempt added to `fleet_sums`, so that exactly that can be taken out again.
fleet_entries = Table(
    "fleet_entries",
    metadata,
    Column("attempt_id", Id, ForeignKey("attempts.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    Column("entry", JSON, nullable=False),
)
# Sums by UTC day, once for each dimension. The measures are whole numbers, so they cancel exactly.
fleet_sums = Table(
    "fleet_sums",
    metadata,
    Column("dimension", Text, primary_key=True),
    Column("day", BigInteger, primary_key=True),
    Column("cluster", Text, primary_key=True),
    Column("value", Text, primary_key=True),
    Column("with_gpus", Boolean, primary_key=True),
    # Subtractions have rows of their own. A writer subtracts before it adds, so in shared rows two could deadlock.
    Column("withdrawn", Boolean, primary_key=True),
    *(Column(name, Float, nullable=False) for name in MEASURES),
    sqlite_with_rowid=False,
)
# Each node's GPU model, for the jobs whose own evidence names none.
node_models = Table(
    "node_models",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("model", Text, nullable=False),
)
# Node outages, as the scheduler or an imported file reported them. They may overlap.
node_events = Table(
    "node_events",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("started", BigInteger, primary_key=True),
    Column("imported", Boolean, primary_key=True),
    # Null while the node is still out.
    Column("ended", BigInteger),
    Column("state", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Index("ix_node_events_ended", "ended"),
)
# The periods whose node events are known, and how many nodes the cluster then had.
node_watches = Table(
    "node_watches",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("imported", Boolean, primary_key=True),
    Column("since", BigInteger, primary_key=True),
    Column("until", BigInteger, nullable=False),
    Column("nodes", Integer, nullable=False),
    # True where `nodes` is only how many had an event.
    Column("guessed", Boolean, nullable=False),
)
