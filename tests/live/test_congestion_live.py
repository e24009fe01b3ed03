"""The queries on congestion, on a real Prometheus with synthetic series."""

import pytest

from helpers.builders.printouts import findings_with_nodes, passed
from helpers.servers.prometheus import climbing, collect, prometheus

pytestmark = pytest.mark.live

RATES = {
    "node_ethtool_received_prio3_pause": 5000,
    "node_infiniband_np_cnp_packets_sent_total": 5000,
    "node_infiniband_roce_adp_retransmits_total": 30,
    "node_infiniband_port_transmit_wait_total": 5e7,
}


def test_only_the_ports_that_climb_fast_are_fetched_and_found(tmp_path):
    nodes = [f"gpu-{number}" for number in range(1, 5)]
    counters = [
        climbing(name, node, rate if node == congested else rate / 1000)
        for congested, (name, rate) in zip(nodes, RATES.items(), strict=True)
        for node in [*nodes, "well"]
    ]
    with prometheus(tmp_path, counters) as url:
        files, notes = collect(url, [*nodes, "well"])
    assert (notes, "prometheus/well.json" in files) == ([], False)
    assert findings_with_nodes(passed(files)) == [("perf.fabric_congestion", nodes)]
