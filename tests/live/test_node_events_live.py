"""A real Slurm's node events, through the sweep into the report."""

import json

import pytest

from helpers.servers.processes import wait_for
from helpers.servers.slurm import cluster
from helpers.sites import Site

pytestmark = pytest.mark.live


def test_drained_and_resumed_nodes_reach_the_report(tmp_path):
    with cluster() as slurm:
        site = Site(tmp_path / "site")

        def update(node, state, reason, events):
            slurm.run(
                "scontrol", "update", f"nodename={node}", f"state={state}", *([f"reason={reason}"] * bool(reason))
            )
            listing = ("sacctmgr", "-nP", "show", "event", "event=node", "format=TimeEnd")
            wait_for(lambda: [end == "Unknown" for end in sorted(slurm.run(*listing).split())] == events, "the event")

        def swept():
            assert site.run("sweep", SLURM_CONF=slurm.configuration)[0] == 0
            own = json.loads(site.run("fleet", "report", "--json")[1])["nodes"]["by_cluster"]["lab"]
            assert 0 < own["unavailability"] < 0.5
            return own["nodes"], own["faults"], own["repairs"], own["still_out"]

        update("node-02", "drain", "Xid 79|GPU 3", [True])
        update("node-03", "drain", "planned upgrade", [True, True])
        wait_for(lambda: site.run("sweep", SLURM_CONF=slurm.configuration)[0] == 0, "a first sweep")
        assert swept() == (4, 1, 0, 2)
        update("node-02", "down", "to the vendor", [False, True, True])
        update("node-02", "resume", None, [False, False, True])
        assert swept() == swept() == (4, 1, 1, 1)
