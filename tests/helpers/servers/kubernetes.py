"""Drives the real API server of tests/live/kube-lab, with the shipped manifests applied to it."""

import json
import os
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from helpers.builders.kube_jobs import NAMESPACE, PATHS, path_of
from helpers.fakes.kubernetes import serve_kubelet
from helpers.servers.processes import program, wait_for
from helpers.support import ROOT

SCRIPT = ROOT / "tests" / "live" / "kube-lab"
MANIFESTS = ROOT / "deploy" / "kubernetes"
PATH = f"{ROOT / '.servers' / 'kubernetes' / 'bin'}{os.pathsep}{os.environ['PATH']}"


class Lab:
    """`kubeconfig` holds a token of the shipped service account. The tests write as an administrator."""

    def __init__(self, folder):
        self.folder, self.logs = folder, {}
        settings = yaml.safe_load((folder / "kubeconfig").read_text())
        self.url = settings["clusters"][0]["cluster"]["server"]
        self.admin = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {settings['users'][0]['user']['token']}"},
            verify=ssl.create_default_context(cafile=folder / "tls.crt"),
            trust_env=False,
            timeout=60,
        )
        self.kubelet = serve_kubelet(self.logs, folder)
        self.kubelet_port = self.kubelet.server_port
        self.applied = self.kubectl("apply", "--warnings-as-errors", "--kustomize", MANIFESTS)
        self.kubectl("create", "namespace", NAMESPACE)
        self.token = self.kubectl("create", "token", "attribution", "--namespace=attribution", "--duration=6h").strip()
        settings["users"][0]["user"]["token"] = self.token
        self.kubeconfig = folder / "kubeconfig-attribution"
        self.kubeconfig.write_text(json.dumps(settings))
        as_shipped = {"Authorization": f"Bearer {self.token}"}
        wait_for(lambda: self.admin.get("/api/v1/nodes", headers=as_shipped).is_success, "the role to take effect")

    def kubectl(self, *arguments):
        command = [program("kubectl", PATH), "--kubeconfig", self.folder / "kubeconfig", *arguments]
        environment = os.environ | {"KUBECACHEDIR": str(self.folder / "cache")}
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def put(self, thing):
        path = path_of(thing)
        if "uid" not in thing["metadata"]:
            stored = self._call("POST", path.rpartition("/")[0], thing)
            thing["metadata"]["uid"] = stored["metadata"]["uid"]
        if "status" in thing:
            self._call("PUT", f"{path}/status", self._call("GET", path) | {"status": thing["status"]})

    def delete(self, thing):
        self._remove(path_of(thing))

    def emptied(self):
        for path in PATHS.values():
            self._remove(path.format(NAMESPACE))
        self._remove(PATHS["Event"].format("default"))
        self.logs.clear()
        return self

    def _remove(self, path):
        self._call("DELETE", path, {"gracePeriodSeconds": 0, "propagationPolicy": "Background"})

    def _call(self, method, path, body=None):
        response = self.admin.request(method, path, json=body)
        assert response.is_success, response.text
        return response.json()


@contextmanager
def kube_lab():
    def run(action):
        done = subprocess.run([SCRIPT, action, folder], env=os.environ | {"PATH": PATH}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    program("kube-apiserver", PATH)
    with tempfile.TemporaryDirectory(prefix="kube-") as folder:
        try:
            run("up")
            lab = Lab(Path(folder))
            yield lab
            lab.kubelet.shutdown()
            lab.admin.close()
        finally:
            run("down")
