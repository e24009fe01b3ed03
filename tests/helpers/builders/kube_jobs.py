"""Writes what Kueue, the job controllers and the kubelets would. A time is a number of seconds from now."""

import itertools
import time
from datetime import UTC, datetime

from helpers.servers.processes import free_port

NAMESPACE = "ml"
PATHS = {
    "Workload": "/apis/kueue.x-k8s.io/v1beta2/namespaces/{}/workloads",
    "Job": "/apis/batch/v1/namespaces/{}/jobs",
    "JobSet": "/apis/jobset.x-k8s.io/v1alpha2/namespaces/{}/jobsets",
    "TrainJob": "/apis/trainer.kubeflow.org/v1alpha1/namespaces/{}/trainjobs",
    "PyTorchJob": "/apis/kubeflow.org/v1/namespaces/{}/pytorchjobs",
    "RayJob": "/apis/ray.io/v1/namespaces/{}/rayjobs",
    "Pod": "/api/v1/namespaces/{}/pods",
    "Event": "/api/v1/namespaces/{}/events",
    "Node": "/api/v1/nodes",
}
PREEMPTED = "Preempted to accommodate a workload (UID: 0a, JobUID: 0b) due to prioritization in the ClusterQueue; preemptor path: /a; preemptee path: /a"
START = -3000

_numbers = itertools.count()
# Fixed for each test, so that the same number is the same time.
_now = [int(time.time())]


def moment(offset):
    return datetime.fromtimestamp(_now[0] + offset, UTC)


def stamp(offset):
    return f"{moment(offset):%Y-%m-%dT%H:%M:%SZ}"


def path_of(thing):
    return f"{PATHS[thing['kind']].format(thing['metadata'].get('namespace'))}/{thing['metadata']['name']}"


def set_condition(thing, kind, status, at, reason, message=""):
    """Its time moves only when its status does."""
    conditions = thing.setdefault("status", {}).setdefault("conditions", [])
    before = next((each for each in conditions if each["type"] == kind), {})
    when = before["lastTransitionTime"] if before.get("status") == str(status) else stamp(at)
    new = {"type": kind, "status": str(status), "reason": reason, "message": message, "lastTransitionTime": when}
    conditions[:] = [*(each for each in conditions if each is not before), new]


def running(since):
    return {"running": {"startedAt": stamp(since)}}


def ended(since, at, code, reason="Error", message=""):
    times = {"startedAt": stamp(since), "finishedAt": stamp(at)}
    return {"terminated": {"exitCode": code, "reason": reason, "message": message, **times}}


def container_status(name, state, last=None):
    known = {"name": name, "state": state, "image": "trainer", "imageID": "", "ready": False}
    return known | {"restartCount": int(bool(last)), "lastState": last or {}}


def _reference(thing):
    metadata = thing["metadata"]
    return {"apiVersion": thing["apiVersion"], "kind": thing["kind"], "name": metadata["name"], "uid": metadata["uid"]}


class Cluster:
    def __init__(self, server):
        self.server, self.nodes, self.events = server, {}, []
        _now[0] = int(time.time())

    def settings(self, **more):
        return {"kubeconfig": self.server.kubeconfig, "retries": 0, **more}

    def create(self, kind, name, namespace=NAMESPACE, metadata=None, **parts):
        version = PATHS[kind].removeprefix("/apis/").removeprefix("/api/").split("/n")[0]
        metadata = {"name": name, **({"namespace": namespace} if kind != "Node" else {}), **(metadata or {})}
        thing = {"apiVersion": version, "kind": kind, "metadata": metadata, **parts}
        self.server.put(thing)
        return thing

    def node(self, name, ready=True, at=-86400, *, answers=True):
        node = self.nodes[name] = self.nodes.get(name) or self.create("Node", name)
        reason, message = {
            True: ("KubeletReady", "kubelet is posting ready status"),
            "Unknown": ("NodeStatusUnknown", "Kubelet stopped posting node status."),
        }[ready]
        set_condition(node, "Ready", ready, at, reason, message)
        port = self.server.kubelet_port if ready is True and answers else free_port()
        node["status"]["addresses"] = [{"type": "InternalIP", "address": "127.0.0.1"}]
        node["status"]["daemonEndpoints"] = {"kubeletEndpoint": {"Port": port}}
        self.server.put(node)
        if at > START:
            change = "NodeReady" if ready is True else "NodeNotReady"
            self.event(node, at, change, f"Node {name} status is now: {change}")

    def event(self, thing, at, reason, message, kind="Normal"):
        namespace = thing["metadata"].get("namespace")
        about = _reference(thing) | ({"namespace": namespace} if namespace else {})
        parts = {"involvedObject": about, "type": kind, "reason": reason, "message": message}
        if thing["kind"] == "Workload":  # Kueue writes through events.k8s.io
            parts |= {"eventTime": f"{stamp(at)[:-1]}.250000Z", "action": reason}
            parts |= {"reportingComponent": "kueue.x-k8s.io/admission", "reportingInstance": "kueue"}
        else:
            parts |= {"firstTimestamp": stamp(at), "lastTimestamp": stamp(at)}
        self.events.append(self.create("Event", f"event.{next(_numbers)}", namespace or "default", **parts))

    def expire_events(self):
        while self.events:
            self.server.delete(self.events.pop())

    def job(self, kind="Job", name="train", **options):
        return Job(self, kind, name, **options)

    def started(self, kind="Job", name="train", at=START, **options):
        return self.job(kind, name, **options).admit(at).start_pods(at + 5)


class Job:
    """`kind` may also be "PodGroup". Pod i runs on gpu-i+1, unless it is told otherwise."""

    def __init__(self, cluster, kind, name, count=2, gpus=1, command=("python", "train.py"), version="v1beta2"):
        self.cluster, self.server, self.kind, self.name = cluster, cluster.server, kind, name
        self.count, self.version, self.pods, self.id = count, version, [], f"{NAMESPACE}/{name}"
        main = {"name": "main", "image": "trainer", "command": list(command)}
        self.spec = {"containers": [main | {"resources": {"limits": {"nvidia.com/gpu": str(gpus)}}}]}
        template = {"spec": self.spec | {"restartPolicy": "Never"}}
        if kind == "PodGroup":
            self.owner, metadata = None, {"annotations": {"kueue.x-k8s.io/is-group-workload": "true"}}
        else:
            spec = self.spec | {"nodeName": "gpu-1"} if kind == "Pod" else {"template": template}
            status = {"status": {"rayClusterName": f"{name}-x7k2p"}} if kind == "RayJob" else {}
            self.owner = cluster.create(kind, name, spec=spec, **status)
            labels = {"kueue.x-k8s.io/job-uid": self.owner["metadata"]["uid"]}
            metadata = {"labels": labels, "ownerReferences": [_reference(self.owner) | {"controller": True}]}
        priority = {"priorityClassRef": {"name": "low"}} if version == "v1beta2" else {"priorityClassName": "low"}
        spec = {
            "queueName": "research",
            "podSets": [{"name": "main", "count": count, "template": template}],
            **priority,
        }
        workload_name = name if kind == "PodGroup" else f"{kind.lower()}-{name}-{next(_numbers):05x}"
        self.workload = cluster.create("Workload", workload_name, metadata=metadata, spec=spec, status={})
        self.workload_id = f"{NAMESPACE}/{workload_name}"

    def admit(self, at, topology=None):
        status, self.admitted = self.workload["status"], at
        for each in [each for each in status.get("conditions", ()) if each["type"] in ("Evicted", "Preempted")]:
            set_condition(self.workload, each["type"], False, at, "QuotaReserved", f"Previously: {each['message']}")
        assignment = {"name": "main", "count": self.count} | ({"topologyAssignment": topology} if topology else {})
        status["admission"] = {"clusterQueue": "gpus", "podSetAssignments": [assignment]}
        set_condition(self.workload, "QuotaReserved", True, at, "QuotaReserved", "Quota reserved in ClusterQueue gpus")
        set_condition(self.workload, "Admitted", True, at, "Admitted", "The workload is admitted")
        self.server.put(self.workload)
        self.cluster.event(self.workload, at + 1, "Admitted", "Admitted by ClusterQueue gpus")
        return self

    def start_pods(self, at, first_node=1):
        self.pods = [self.pod(index, at, f"gpu-{first_node + index}") for index in range(self.count)]
        return self

    def pod(self, index, at, node, state=None, **spec):
        if node not in self.cluster.nodes:
            self.cluster.node(node)
        name, spec = f"{self.name}-{index}-{next(_numbers):05x}", self.spec | {"nodeName": node, **spec}
        if self.kind == "PyTorchJob":
            name = f"{self.name}-worker-{index}"
            spec["containers"] = [spec["containers"][0] | {"env": [{"name": "RANK", "value": str(index)}]}]
        pod = (
            self.owner
            if self.kind == "Pod"
            else self.cluster.create("Pod", name, metadata=self._marks(index), spec=spec)
        )
        pod["status"] = {"phase": "Running", "containerStatuses": [container_status("main", state or running(at))]}
        set_condition(pod, "PodScheduled", True, at, "")
        self.server.put(pod)
        self.log(pod, [(at, "starting")])
        return pod

    def log(self, pod, lines, container="main", previous=False):
        self.server.logs[pod["metadata"]["name"], container, previous] = lines

    def exit(self, index, at, code=1, reason="Error", says=(), message=""):
        pod = self.pods[index]
        status = pod["status"]["containerStatuses"][0]
        state = ended(at, at, code, reason, message)
        state["terminated"]["startedAt"] = status["state"]["running"]["startedAt"]
        status["state"], pod["status"]["phase"] = state, "Failed" if code else "Succeeded"
        self.server.put(pod)
        self.server.logs[pod["metadata"]["name"], "main", False] += [(at - 1, line) for line in says]
        return self

    def disrupt(self, index, at, reason, message):
        set_condition(self.pods[index], "DisruptionTarget", True, at, reason, message)
        self.server.put(self.pods[index])
        return self

    def finish(self, at, reason="Failed", message="Job has reached the specified backoff limit"):
        set_condition(self.workload, "Finished", True, at, reason, message)
        self.server.put(self.workload)
        return self

    def evict(self, at, reason="Preempted", message=PREEMPTED):
        """The pods go, and 20 seconds later the admission."""
        status = self.workload["status"]
        set_condition(self.workload, "Evicted", True, at, reason, message)
        self.cluster.event(self.workload, at, f"EvictedDueTo{reason}", message)
        if reason == "Preempted":
            set_condition(self.workload, "Preempted", True, at, "InClusterQueue", message)
        kind, _, cause = reason.partition("DueTo")
        evictions = status.setdefault("schedulingStats", {"evictions": []})["evictions"]
        evictions.append({"reason": kind, "underlyingCause": cause, "count": 1})
        self.delete_pods()
        del status["admission"]
        past = f"accumulatedPast{'Execution' if self.version == 'v1beta2' else 'Exexcution'}TimeSeconds"
        status[past] = status.get(past, 0) + at + 20 - self.admitted
        set_condition(self.workload, "Requeued", reason in ("Preempted", "NodeFailures"), at + 20, reason, message)
        set_condition(self.workload, "QuotaReserved", False, at + 20, "Pending", message)
        set_condition(self.workload, "Admitted", False, at + 20, "NoReservation", "The workload has no reservation")
        self.server.put(self.workload)
        return self

    def delete_pods(self):
        while self.pods:
            self.server.delete(self.pods.pop())
        return self

    def delete(self, *, pods=True):
        for thing in filter(None, (self.workload, self.owner)):
            self.server.delete(thing)
        return self.delete_pods() if pods else self

    def _marks(self, index):
        jobset = {"jobset.sigs.k8s.io/jobset-name": self.name, "jobset.sigs.k8s.io/replicatedjob-replicas": "1"}
        labels = {
            "Job": {"batch.kubernetes.io/job-name": self.name},
            "JobSet": jobset | {"jobset.sigs.k8s.io/jobset-uid": self.owner and self.owner["metadata"]["uid"]},
            "TrainJob": jobset,
            "PyTorchJob": {"training.kubeflow.org/job-name": self.name},
            "RayJob": {"ray.io/cluster": f"{self.name}-x7k2p"},
            "PodGroup": {"kueue.x-k8s.io/pod-group-name": self.name},
        }[self.kind]
        marks = {"labels": labels}
        if self.kind in ("Job", "JobSet", "TrainJob"):
            marks["annotations"] = {"batch.kubernetes.io/job-completion-index": str(index)}
        if self.kind in ("Job", "PyTorchJob"):
            marks["ownerReferences"] = [_reference(self.owner)]
        return marks
