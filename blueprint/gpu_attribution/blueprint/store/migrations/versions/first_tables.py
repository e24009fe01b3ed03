"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "attempts",
        sa.Column("id", Id, nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.Column("started", sa.BigInteger(), nullable=False),
        sa.Column("diagnosis_id", Id),
        sa.Column("time", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.Integer()),
        sa.Column("name", sa.Text()),
        sa.Column("user_name", sa.Text()),
        sa.Column("account", sa.Text()),
        sa.Column("partition_name", sa.Text()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("sub_domain", sa.Text(), nullable=False),
        sa.Column("confidence", sa.Text(), nullable=False),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.Column("provisional", sa.Boolean(), nullable=False),
        sa.Column("node_count", sa.Integer(), nullable=False),
        sa.Column("gpu_count", sa.Integer()),
        sa.Column("gpu_seconds", sa.Float(), nullable=False),
        sa.Column("responsible_nodes", sa.Text(), nullable=False),
        sa.Column("gaps", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_attempts"),
        sa.UniqueConstraint("job_id", "cluster", "started", name="uq_attempts_job_id_cluster_started"),
    )
    op.create_index(
        "ix_attempts_cause", "attempts", ["cause", "time", "id", "cluster", "state", "sub_domain", "user_name"]
    )
    op.create_index("ix_attempts_time", "attempts", ["time", "id", "cluster", "state", "sub_domain", "cause"])
    op.create_index(
        "ix_attempts_user", "attempts", ["user_name", "time", "id", "cluster", "state", "sub_domain", "cause"]
    )
    op.create_table(
        "counters",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("value", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("name", "label", name="pk_counters"),
    )
    op.create_table(
        "cursors",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("swept_from", sa.BigInteger(), nullable=False),
        sa.Column("swept_until", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_cursors"),
    )
    op.create_table(
        "requests",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("created", sa.BigInteger(), nullable=False),
        sa.Column("lookup", sa.JSON(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("diagnosis_id", Id),
        sa.Column("error", sa.JSON()),
        sa.PrimaryKeyConstraint("id", name="pk_requests"),
    )
    op.create_index("ix_requests_created", "requests", ["created"])
    op.create_table(
        "retries",
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text().with_variant(sa.Text(collation="C"), "postgresql"), nullable=False),
        sa.Column("started", sa.BigInteger(), nullable=False),
        sa.Column("ended", sa.BigInteger(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("due", sa.BigInteger()),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("sweepable", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("cluster", "job_id", "started", name="pk_retries"),
    )
    op.create_index("ix_retries_due", "retries", ["due"])
    op.create_table(
        "totals",
        sa.Column("span", sa.Integer(), nullable=False),
        sa.Column("time", sa.BigInteger(), nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("sub_domain", sa.Text(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("gaps", sa.Text(), nullable=False),
        sa.Column("jobs", sa.BigInteger(), nullable=False),
        sa.Column("gpu_seconds", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("span", "time", "cluster", "sub_domain", "cause", "gaps", name="pk_totals"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attempt_nodes",
        sa.Column("attempt_id", Id, nullable=False),
        sa.Column("node", sa.Text(), nullable=False),
        sa.Column("cluster", sa.Text(), nullable=False),
        sa.Column("time", sa.BigInteger(), nullable=False),
        sa.Column("role", sa.SmallInteger(), nullable=False),
        sa.Column("drain", sa.Boolean(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=False),
        sa.Column("gpu", sa.Text()),
        sa.ForeignKeyConstraint(
            ["attempt_id"], ["attempts.id"], name="fk_attempt_nodes_attempt_id", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("attempt_id", "node", name="pk_attempt_nodes"),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "ix_attempt_nodes_node", "attempt_nodes", ["node", "time", "attempt_id", "cluster", "role", "cause"]
    )
    op.create_index(
        "ix_faults_node",
        "attempt_nodes",
        ["node", "time", "attempt_id", "cluster", "role", "cause", "gpu"],
        sqlite_where=sa.text("role = 2"),
        postgresql_where=sa.text("role = 2"),
    )
    op.create_index(
        "ix_faults_time",
        "attempt_nodes",
        ["time", "cluster"],
        sqlite_where=sa.text("role = 2"),
        postgresql_where=sa.text("role = 2"),
    )
    op.create_table(
        "diagnoses",
        sa.Column("id", Id, nullable=False),
        sa.Column("attempt_id", Id, nullable=False),
        sa.Column("supersedes", Id),
        sa.Column("created", sa.BigInteger(), nullable=False),
        sa.Column("provisional", sa.Text()),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_diagnoses_attempt_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name="pk_diagnoses"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_diagnoses_attempt_id", "diagnoses", ["attempt_id"])
    op.create_table(
        "evidence",
        sa.Column("attempt_id", Id, nullable=False),
        sa.Column("source_key", sa.Text(), nullable=False),
        sa.Column("about", sa.JSON(), nullable=False),
        sa.Column("content", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["attempt_id"], ["attempts.id"], name="fk_evidence_attempt_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("attempt_id", "source_key", name="pk_evidence"),
    )
    op.create_table(
        "outbox",
        sa.Column("output", sa.Text(), nullable=False),
        sa.Column("diagnosis_id", Id, nullable=False),
        sa.ForeignKeyConstraint(["diagnosis_id"], ["diagnoses.id"], name="fk_outbox_diagnosis_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("output", "diagnosis_id", name="pk_outbox"),
    )
