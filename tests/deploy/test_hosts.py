"""Two ranks train across the manifests' own containers, while those are replaced."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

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

    def listed(what):
        command = [*admin, f"--address={service}:7460", what, "--json"]
        return json.loads(subprocess.check_output(command))

    # Workers and ranks find the new leader each in its own time, and training goes on meanwhile.
    wait_until(lambda: [each["name"] for each in listed("workers")] == ["worker-2", "worker-3"], 60)
    wait_until(
        lambda: [r["state"] for job in listed("jobs") for r in job["ranks"]] == ["live"] * 2, 60
    )
    training.go_on()
    assert training.finish(ranks(2, 26, 4)) == [[f"worker-{n}=grpc" for n in range(4)]] * 2
    assert events(standby, "coordinator").count("elected") == 1, standby.log(
        "coordinator"
    ).read_text()


READ_ONE_EPOCH = """
import sys, feedline as fl
from support import AUGMENT, summary
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), AUGMENT)
print(*map(summary, fl.Loader(pipeline, 4, timeout=float(sys.argv[2]))))
"""


@pytest.mark.parametrize("mutual", [False, True])
def test_the_chart_with_tls_from_a_secret(cluster, load, mutual):
    authority, service, folder = trustme.CA(), "pool-coordinator.default", cluster.folder
    pool = authority.issue_cert(service)
    values = {"workers": {"dataClaim": "training-data", "cpus": 1}}
    manifests = rendering.chart(values | {"tls": {"secret": "pool-tls", "mutual": mutual}})
    cluster.secrets["pool-tokens"] = {"token": "t", "worker-token": "w", "admin-token": "a"}
    cluster.secrets["pool-tls"] = {
        "ca.crt": authority.cert_pem.bytes(),
        "tls.crt": pool.cert_chain_pems[0].bytes(),
        "tls.key": pool.private_key_pem.bytes(),
    }
    for component, *domains in (("coordinator", service), ("worker",)):
        pod = cluster.pod(named(manifests, "Deployment", f"pool-{component}"), component, *domains)
        pod.start(component).wait_ready(component)
    trainer = cluster.pod(named(rendering.job("base"), "Job", "train"), "trainer")
    trustme.CA().cert_pem.write_to_path(folder / "stranger")
    authority.issue_cert("trainer").private_key_and_cert_chain_pem.write_to_path(folder / "own")

    def read(timeout, **tls):
        variables = {"ADDRESS": f"{service}:7460", "TOKEN": "t"}
        variables |= {f"TLS_{name}": str(folder / file) for name, file in tls.items()}
        command = [sys.executable, "-c", READ_ONE_EPOCH, cluster.claims["training-data"], timeout]
        environment = os.environ | {f"FEEDLINE_{name}": value for name, value in variables.items()}
        done = subprocess.run([*trainer.inside, *command], env=environment, capture_output=True)
        return done.stdout.decode().strip()

    own = {"CERT": "own", "KEY": "own"} if mutual else {}
    assert read("60", CA="pool-tls/ca.crt", **own) == " ".join(map(str, map(summary, load(26, 4))))
    assert not read("1", CA="stranger", **own)
    assert not (read("1", CA="pool-tls/ca.crt") if mutual else read("1"))


def test_a_worker_soon_finds_a_coordinator_whose_name_was_absent(cluster):
    manifests = rendering.chart({"workers": {"dataClaim": "training-data", "cpus": 1}})
    cluster.secrets["pool-tokens"] = {"token": "t", "worker-token": "w", "admin-token": "a"}
    worker = cluster.pod(named(manifests, "Deployment", "pool-worker"), "worker").start("worker")

    # gRPC's resolver waits 1.6 times as long after each failure, and would not ask this often.
    wait_until(lambda: cluster.lookups("pool-coordinator.default") >= 12, 60)
    deployment = named(manifests, "Deployment", "pool-coordinator")
    coordinator = cluster.pod(deployment, "coordinator", "pool-coordinator.default")
    coordinator.start("coordinator")
    worker.wait_ready("worker")
    admin = [*coordinator.inside, *COMMAND, "admin", "--token=a", "workers", "--json"]
    (listed,) = json.loads(subprocess.check_output(admin))
    assert listed["report"]["endpoint"]["address"] == f"{worker.address}:7461"
