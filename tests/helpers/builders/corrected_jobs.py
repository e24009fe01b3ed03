"""Synthetic stored jobs, and an operator who speaks on them."""

import time
from datetime import UTC, datetime

from gpu_attribution.blueprint.core.corrections import Signed
from gpu_attribution.blueprint.features.corrections import recording
from gpu_attribution.blueprint.features.corrections.recording import Statement
from helpers.support import OFF_THE_BUS, ruleset

NO_SEAT = "[rank{}]: vault-agent: fatal: no licence seat left on host lic{} after {} tries"
SEAT_RULE = """
[[signature]]
id = "no-licence-seat"
pattern = 'no licence seat left'
role = "cause"
cause = "app.environment"
matches = ["vault-agent: fatal: no licence seat left"]
"""


def lose_a_gpu(site, slurm, job="1", node="gpu-2", log=("step 1 loss 2.0",), **fields):
    """Stores a job for which the engine blames the node."""
    end = int(time.time()) - 600
    stamp = datetime.fromtimestamp(end - 20, UTC).isoformat()
    slurm.add(job, end=end, log=log, **fields)
    slurm.write(f"nodes/{node}.log", [f"{stamp} {node} kernel: {OFF_THE_BUS}"])
    return site.configure(files={"node_logs": [f"{slurm.work}/nodes/{{node}}.log"]}).answer(job).record


def say(site, record, **said):
    statement = Statement(**{"author": "ana", "reason": "we looked"} | said)
    return recording.record_statement(site.database, ruleset(), record.id, statement)


def take_back(site, entry):
    return recording.withdraw(site.database, ruleset(), int(entry.id), Signed(author="bo"))


def current(site, job="1"):
    return site.stored(job_id=job)[0]
