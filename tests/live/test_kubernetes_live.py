"""What only a real API server can show. The Kueue tests that take the `kube` fixture run against it too."""

import json
import sys
import tomllib

import pytest

from gpu_attribution.blueprint import BackendError
from gpu_attribution.blueprint.core.config import Config
from gpu_attribution.blueprint.runtime.checks import run_checks
from helpers.builders.kube_jobs import START, Cluster, moment
from helpers.servers.processes import wait_for
from helpers.sites import Site, coverage
from helpers.support import verdict

pytestmark = pytest.mark.live

ACCOUNT = "system:serviceaccount:attribution:attribution"
WORKLOADS = "customresourcedefinition/workloads.kueue.x-k8s.io"


@pytest.fixture
def cluster(kube_server):
    return Cluster(kube_server.emptied())


@pytest.fixture
def site(tmp_path, cluster):
    made = Site(tmp_path / "site", scheduler="kueue", kueue=cluster.settings())
    yield made
    made.close()


def oom_killed(cluster):
    return cluster.started().exit(1, -900, 137, "OOMKilled").finish(-890).id


def test_the_manifests_are_accepted_under_the_restricted_standard(kube_server):
    deployments = json.loads(kube_server.kubectl("get", "deployments", "--namespace=attribution", "-o=json"))["items"]
    pods = [each["spec"]["template"]["spec"] for each in deployments]
    assert [pod["containers"][0]["args"] for pod in pods] == [["serve"], ["sweep", "--watch"], ["worker"]]
    for pod in pods:
        assert (pod["securityContext"]["runAsUser"], pod["serviceAccountName"]) == (10001, "attribution")
        assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    stored = json.loads(kube_server.kubectl("get", "configmap/attribution", "--namespace=attribution", "-o=json"))
    settings = tomllib.loads(stored["data"]["attribution.toml"])
    assert settings.pop("workers") == {"enabled": True}
    assert Config(**settings).kueue.cluster == "kubernetes"


@pytest.mark.parametrize(
    ("verb", "resource", "allowed"),
    [
        ("get", "pods/log", True),
        *((verb, "secrets", False) for verb in ("get", "list")),
        ("get", "configmaps", False),
        ("get", "nodes/proxy", False),
        ("create", "pods/exec", False),
        ("delete", "pods", False),
        ("patch", "nodes", False),
    ],
)
def test_the_role_only_reads(kube_server, verb, resource, allowed):
    name, _, part = resource.partition("/")
    spec = {"user": ACCOUNT, "resourceAttributes": {"verb": verb, "resource": name, "subresource": part}}
    review = kube_server.admin.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", json={"spec": spec})
    assert review.json()["status"]["allowed"] == allowed


def test_a_user_without_the_role_is_told_to_bind_it(kube_server, site):
    site.configure(kueue={"kubeconfig": kube_server.folder / "kubeconfig-reader"})
    with pytest.raises(BackendError, match=r"403.*forbidden"):
        site.diagnose("ml/train")
    [check] = [each for each in run_checks(site.service().pipeline) if each.subject == "kueue"]
    assert check.status == "failed" and "rbac.yaml" in check.fix


def test_a_cluster_that_serves_only_v1beta1(kube_server, cluster, site):
    def serve_v1beta2(served):
        change = [{"op": "replace", "path": "/spec/versions/0/served", "value": served}]
        kube_server.kubectl("patch", WORKLOADS, "--type=json", "--patch", json.dumps(change))
        wait_for(lambda: ("v1beta2" in kube_server.admin.get("/apis/kueue.x-k8s.io").text) == served, "discovery")
        path = "/apis/kueue.x-k8s.io/v1beta2/workloads"
        wait_for(lambda: kube_server.admin.get(path).is_success == served, "the version")

    topology = {"levels": ["kubernetes.io/hostname"], "domains": [{"values": ["gpu-7"], "count": 2}]}
    cluster.job(name="placed", version="v1beta1").admit(START, topology).finish(-900)
    cluster.started(version="v1beta1").evict(-900)
    cluster.expire_events()
    serve_v1beta2(False)
    try:
        assert site.sweep().stored.total() == 2
        preempted, placed = site.diagnose("ml/train"), site.diagnose("ml/placed")
    finally:
        serve_v1beta2(True)
    assert (preempted.cause, preempted.workload.start) == ("scheduler.preempted", moment(START))
    assert placed.workload.nodes == ("gpu-7",)


def test_a_pods_own_credentials_are_used(kube_server, cluster, site, monkeypatch, tmp_path):
    from kubernetes.config import incluster_config

    (tmp_path / "token").write_text(kube_server.token)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(kube_server.folder / "tls.crt"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", kube_server.url.rpartition(":")[2])
    diagnosis = site.configure(kueue=None).diagnose(oom_killed(cluster))
    assert (diagnosis.workload.cluster, coverage(diagnosis, "pod_logs").sources_read) == ("kubernetes", 2)


def test_a_credential_plugin_is_used(kube_server, cluster, site, tmp_path):
    version = "client.authentication.k8s.io/v1"
    credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": kube_server.token}}
    settings = json.loads(kube_server.kubeconfig.read_text())
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", f"print({json.dumps(credential)!r})"]}
    settings["users"][0]["user"] = {"exec": plugin}
    (tmp_path / "kubeconfig").write_text(json.dumps(settings))
    diagnosis = site.configure(kueue={"kubeconfig": tmp_path / "kubeconfig"}).diagnose(oom_killed(cluster))
    assert verdict(diagnosis) == ("app.host_oom", [], [1], [])
