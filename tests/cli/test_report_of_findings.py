from helpers.command import attribution
from helpers.support import write

LINKS = "GPU {}: NVIDIA H100 80GB HBM3 (UUID: GPU-0{})\n" + "".join(
    f"\t Link {link}: 26.562 GB/s\n" for link in range(18)
)
HEALTHY = [LINKS.format(gpu, gpu) for gpu in range(8)]


def report(folder, gpus):
    return attribution("diagnose", write(folder, {"links.txt": "".join(gpus)}))[1]


def test_synthetic_captures_alone_are_not_reported_as_a_failed_job(tmp_path):
    healthy = report(tmp_path, HEALTHY)
    assert healthy.startswith("No job's log was given; the captures show nothing wrong")
    assert ("Collect" in healthy, "1 capture" in healthy) == (False, True)


def test_a_finding_comes_with_its_line_its_fix_and_how_to_confirm_it(tmp_path):
    degraded = report(tmp_path, [*HEALTHY[:7], HEALTHY[7].replace("Link 3: 26.562 GB/s", "Link 3: <inactive>")])
    assert all(part in degraded for part in ("show 1 finding", "links.txt:", "Fix: ", "Confirm: "))
