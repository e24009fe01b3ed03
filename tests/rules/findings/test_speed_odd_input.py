"""Synthetic logs with their numbers and lines scrambled: no check on speed may fail on them."""

import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_attribution.blueprint.views.job_report import JobReport
from gpu_attribution.dashboard.job_page import standalone_page
from gpu_attribution.rules.findings.speed.baseline import compare_with_baseline
from helpers.builders.speed_logs import megatron, nccl_start, nccl_test, setting, stamp
from helpers.support import diagnose, ruleset

PAIR = ("gpu-1", "gpu-2")
LOGS = (
    [*nccl_start(more=[setting("NCCL_IB_QPS_PER_CONNECTION", 1)]), *nccl_test(PAIR, 90), *nccl_test(["gpu-3"], 400)],
    megatron([2] * 12 + [3] * 12),
    [
        f"{stamp(step)} [rank {rank}] step {step} loss 2.1 fwd={rank}.5 dt: 9.0"
        for step in range(6)
        for rank in range(4)
    ],
    [f" 12%|#2   | {step}/1000 [{step:02}:00<14:40,  4.00it/s]" for step in range(20)],
)
ODD = st.sampled_from(
    ["0", "00", "1", "999999999999", "9" * 400, "1e99", "1e-99", "-1", "nan", "0.00", "", "\r", "\u0663"]
)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@settings(max_examples=60)
@given(
    st.sampled_from(LOGS),
    st.randoms(use_true_random=True),
    st.lists(ODD, min_size=1, max_size=3),
    st.sampled_from([0.03, 0.3]),
)
def test_scrambled_logs_give_a_diagnosis_a_comparison_and_a_page(log, rng, odd, share):
    kept = "\n".join(line for line in log if rng.random() > share)
    text = re.sub(r"\d+(?:\.\d+)?", lambda number: rng.choice(odd) if rng.random() < share else number[0], kept)
    own, good = diagnose({"run.log": f"start\n{text}"}), diagnose({"good.log": log})
    for diagnosis in (compare_with_baseline(own, good, "good.log"), compare_with_baseline(good, own, "run.log")):
        assert json.loads(diagnosis.to_json(), parse_constant=refuse)["responsible_nodes"] == []
        assert "How fast it ran" in standalone_page(JobReport(diagnosis, ruleset().causes))
