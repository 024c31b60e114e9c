"""Two ranks train across the manifests' own containers, while those are replaced."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from deploy import rendering
from deploy.kubelet import GATEWAY, Cluster
from deploy.rendering import named
from programs import etcd_server
from support import COMMAND, forever, summary, wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() or not all(map(shutil.which, ("ip", "dnsmasq"))),
    reason="this needs root, iproute2 and dnsmasq",
)
# Well over what a rank prefetches.
STEPS = 150


@pytest.fixture
def cluster(tmp_path, folder):
    shutil.copy(Path(__file__).with_name("train.py"), tmp_path)
    with contextlib.ExitStack() as stack:
        made = Cluster(tmp_path, stack)
        made.claims["training-data"] = folder(26)
        yield made


class Training:
    def __init__(self, cluster, job):
        self._folder = cluster.folder
        index = "batch.kubernetes.io/job-completion-index"
        self.pods = [
            cluster.pod(job, f"train-{n}", f"train-{n}.train", annotations={index: str(n)})
            for n in range(job["spec"]["completions"])
        ]

    def go_on(self):
        def steps():
            for pod in self.pods:
                assert pod.processes["trainer"].poll() is None, pod.log("trainer").read_text()
            return len(self._lines(0))

        wanted = steps() + STEPS
        wait_until(lambda: steps() >= wanted, 120)

    def finish(self, undisturbed):
        """Compares every batch, and gives each rank's workers and transports."""
        (self._folder / "stop").touch()
        assert [pod.processes["trainer"].wait(60) for pod in self.pods] == [0, 0]
        for rank, loader in enumerate(undisturbed):
            for line, batch in zip(self._lines(rank)[:-1], forever(loader), strict=False):
                assert line == str(summary(batch))
        return [self._lines(rank)[-1].split() for rank in range(2)]

    def _lines(self, rank):
        record = self._folder / f"batches-{rank}"
        return record.read_text().splitlines() if record.exists() else []


def events(pod, container):
    lines = pod.log(container).read_text().splitlines()
    return [json.loads(line).get("event") for line in lines if not line.startswith("ready: ")]


def test_the_job_with_its_sidecars(cluster, ranks):
    manifests = rendering.job("base")
    cluster.secrets["feedline"] = {"token": "t", "worker-token": "w", "admin-token": "a"}
    deployment = named(manifests, "Deployment", "train-coordinator")
    coordinator = cluster.pod(deployment, "coordinator", "train-coordinator").start("coordinator")
    training = Training(cluster, named(manifests, "Job", "train"))
    for pod in [pod.start("feedline") for pod in training.pods]:
        pod.wait_ready("feedline")
        pod.start("trainer")
    coordinator.wait_ready("coordinator")
    training.go_on()
    for pod in training.pods:
        assert pod.stop("feedline") == 0
        training.go_on()
        pod.start("feedline").wait_ready("feedline")
        training.go_on()
    assert training.finish(ranks(2, 26, 4)) == [
        ["train-0-7461=shm", "train-1-7461=grpc"],
        ["train-0-7461=grpc", "train-1-7461=shm"],
    ]
    assert events(coordinator, "coordinator").count("worker_joined") == 4


def test_the_charts_pool_and_replicas(cluster, ranks):
    server = etcd_server(cluster.folder, host=GATEWAY, prefix=cluster.on_node)
    _, etcd = cluster.stack.enter_context(server)
    values = {
        "coordinator": {"replicas": 2, "etcd": {"url": f"etcd://{etcd}"}},
        "workers": {"dataClaim": "training-data", "cpus": 1},
    }
    manifests, service = rendering.chart(values), "pool-coordinator.default"
    tokens = named(manifests, "Secret", "pool-tokens")["data"]
    tokens = {key: base64.b64decode(value).decode() for key, value in tokens.items()}
    cluster.secrets = {"pool-tokens": tokens, "feedline": tokens}

    def pod(component, number, *domains):
        deployment = named(manifests, "Deployment", f"pool-{component}")
        started = cluster.pod(deployment, f"{component}-{number}", *domains).start(component)
        started.wait_ready(component)
        return started

    leader, standby = (pod("coordinator", number, service) for number in range(2))
    old = [pod("worker", number) for number in range(2)]
    # The Job's trainers, led to the pool, and with their sidecars never started.
    training = Training(cluster, named(rendering.job("base"), "Job", "train"))
    for each in training.pods:
        each.containers["trainer"]["env"].append(
            {"name": "FEEDLINE_ADDRESS", "value": f"{service}:7460"}
        )
        each.start("trainer")
    training.go_on()
    for number, worker in enumerate(old, 2):
        pod("worker", number)
        assert worker.stop("worker") == 0
        training.go_on()
        leader.processes["coordinator"].kill()  # So the last worker joins the other replica.
    admin = [*standby.inside, *COMMAND, "admin", f"--token={tokens['admin-token']}"]
    workers = subprocess.check_output([*admin, f"--address={service}:7460", "workers", "--json"])
    assert [each["name"] for each in json.loads(workers)] == ["worker-2", "worker-3"]
    assert training.finish(ranks(2, 26, 4)) == [[f"worker-{n}=grpc" for n in range(4)]] * 2
    assert events(standby, "coordinator").count("elected") == 1
