"""No container engine runs here: Compose reads the files, and their commands run as processes."""

import json
import os
import subprocess
from contextlib import ExitStack

import httpx
import pytest

from servers import free_port, program, running, wait_for
from sites import OUT_OF_MEMORY, PROGRAM
from support import ROOT

pytestmark = pytest.mark.live


def services(*flags, **variables):
    compose = program("docker-compose", ROOT / ".servers" / "compose" / "bin")
    environment = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run(
        [compose, *flags, "config", "--format", "json"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_the_profile_adds_loki_and_prometheus_and_every_port_stays_on_loopback():
    whole = services("--env-file", "deploy/compose/observability.env")
    assert set(services()) == {"serve", "sweep", "worker", "postgres"} == set(whole) - {"loki", "prometheus"}
    assert whole["worker"]["environment"]["ATTRIBUTION_LOKI__URL"] == "http://loki:3100"
    assert {port["host_ip"] for service in whole.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    subprocess.run(
        [program("promtool"), "check", "config", ROOT / "deploy/compose/prometheus.yml"],
        check=True,
        capture_output=True,
    )


@pytest.mark.parametrize(("scheduler", "mount"), [("slurm", "/run/munge"), ("kueue", "/etc/attribution/kubeconfig")])
def test_a_schedulers_file_adds_to_the_mounts(scheduler, mount):
    sweep = services("-f", "compose.yaml", "-f", f"deploy/compose/{scheduler}.yaml", KUBECONFIG="/kubeconfig")["sweep"]
    assert {mount, "/etc/attribution/attribution.toml"} <= {
        volume["target"] for volume in sweep["volumes"] if volume["read_only"]
    }


def test_its_commands_work_together(slurm, postgres_server, tmp_path):
    slurm.add("1", log=[OUT_OF_MEMORY])
    described, port, url = services(READ_TOKENS="r" * 16), free_port(), postgres_server.new_database()

    def as_process(service):
        [settings] = service["volumes"]
        here = {
            "ATTRIBUTION_CONFIG": settings["source"],
            "ATTRIBUTION_DATABASE_URL": url,
            "PATH": f"{slurm.bin}:{os.environ['PATH']}",
        }
        command = [{"0.0.0.0": "127.0.0.1", "8000": str(port)}.get(word, word) for word in service["command"]]
        return [PROGRAM, *command], os.environ | service["environment"] | here

    with ExitStack() as started:
        for name in ("sweep", "worker"):
            command, environment = as_process(described[name])
            process = started.enter_context(subprocess.Popen(command, env=environment))
            started.callback(process.terminate)
        command, environment = as_process(described["serve"])
        started.enter_context(running(command, port, tmp_path / "serve.log", env=environment))
        client = started.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))
        assert (client.get("/healthz").status_code, client.get("/v1/diagnoses").status_code) == (200, 401)
        client.headers["authorization"] = f"Bearer {'r' * 16}"
        [diagnosis] = wait_for(lambda: client.get("/v1/diagnoses").json()["items"], "the worker's diagnosis")
        assert diagnosis["cause"] == "app.gpu_oom" and "attribution_workers 1.0" in client.get("/metrics").text
