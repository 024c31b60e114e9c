"""`feedline.ray.WorkerPool`, on a real cluster."""

import contextlib
import itertools
import subprocess
import sys

import psutil
import pytest
import ray

import feedline as fl
from docstrings import check_described, check_examples
from feedline.ray import WorkerPool
from ray_cluster import kill
from support import has_ended, image_folder, summary, wait_until

pytestmark = pytest.mark.slow


def running(cluster, command, node_id=None):
    """The processes that run `feedline COMMAND`."""
    found = []
    for each in cluster.processes(node_id):
        with contextlib.suppress(psutil.NoSuchProcess):
            if each.cmdline()[1:4:2] == ["-c", command]:
                found.append(each)
    return found


def all_servers(cluster):
    commands = running(cluster, "worker") + running(cluster, "coordinator")
    return commands + [child for each in commands for child in each.children(recursive=True)]


def serving(pool):
    with fl.Admin(pool.address, pool.admin_token) as admin:
        return [each["name"] for each in admin.workers() if each["state"] == "serving"]


def test_the_stream_is_the_same_through_dead_nodes_and_actors_and_resizing(
    ray_cluster, load, folder
):
    expected = [summary(batch) for batch in load(400, 2)]
    with WorkerPool(folder(400), workers=1, threads=1) as pool:
        batches = iter(load(400, 2, address=pool.address, token=pool.token))
        got = []

        def read(count):
            got.extend(map(summary, itertools.islice(batches, count)))

        read(10)
        # It is the only worker, so the stream goes on only if Ray starts it on the other node.
        (home,) = (each for each in ray_cluster.node_ids() if running(ray_cluster, "worker", each))
        ray_cluster.kill_node(home)
        read(80)
        assert len(running(ray_cluster, "worker", *ray_cluster.node_ids())) == 1

        (coordinator,) = running(ray_cluster, "coordinator")
        kill([coordinator.parent()])
        wait_until(lambda: has_ended(coordinator))
        pool.resize(2)
        wait_until(lambda: len(serving(pool)) == 2)
        read(40)
        with pytest.raises(fl.SpecError, match="room for 2 of 3 workers"):
            pool.resize(3)
        pool.resize(1)
        assert pool.workers == len(running(ray_cluster, "worker")) == 1
        read(None)
        servers = all_servers(ray_cluster)
    assert got == expected
    assert len(servers) >= 3 and all(map(has_ended, servers))
    with pytest.raises(fl.SpecError, match="is closed"):
        pool.resize(1)


DRIVER = """
import sys
from feedline.ray import WorkerPool
settings = {"shared_index": "index", "allow_modules": "mine", "env": {"FEEDLINE_CACHE_BYTES": 0}}
pool = WorkerPool(["."], **settings)
print("pool", pool.address, pool.token, flush=True)
sys.stdin.read()
"""


def test_each_node_has_a_guarded_worker_until_the_driver_is_killed(ray_cluster, load, folder):
    root, pipes = folder(26), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER], cwd=root, **pipes) as driver:
        _, address, token = next(line for line in driver.stdout if line.startswith("pool")).split()
        assert len(list(load(26, 13, address=address, token=token))) == 2
        with pytest.raises(fl.AccessError, match="no token was given"):
            len(load(26, 13, address=address))
        for node_id in ray_cluster.node_ids():
            (worker,) = running(ray_cluster, "worker", node_id)
            assert worker.environ()["FEEDLINE_SHARED_INDEX"] == str(root / "index")
            assert worker.environ()["FEEDLINE_CACHE_BYTES"] == "0"
            assert "--allow-module=mine" in worker.cmdline()
            assert token not in " ".join(worker.cmdline())
        assert len(running(ray_cluster, "worker")) == 2, "the head has no CPUs, and so no worker"
        servers = all_servers(ray_cluster)
        driver.kill()
    wait_until(lambda: all(map(has_ended, servers)))


def test_a_pool_that_cannot_start_says_why_and_leaves_nothing(ray_cluster, tmp_path):
    with pytest.raises(fl.SpecError, match="room for 0 of 1 workers, as each needs 3 CPU"):
        WorkerPool(tmp_path, threads=3)
    with pytest.raises(fl.SpecError, match="needs 1 GPU, and its nodes have 0 GPU"):
        WorkerPool(tmp_path, 2, num_gpus=1)
    with pytest.raises(
        fl.WaitTimeoutError, match=r"1 of 1 workers .* needs 1 disk, .* 0 disk free"
    ):
        WorkerPool(tmp_path, resources={"disk": 1}, wait_for_nodes=True, timeout=0.1)
    with pytest.raises(fl.FeedlineError, match=r"(?s)worker on 127.0.0.1 could not.*not a folder"):
        WorkerPool(tmp_path / "absent", 1)
    wait_until(lambda: not running(ray_cluster, "worker") + running(ray_cluster, "coordinator"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data_roots": []}, "data_roots is empty"),
        ({"workers": 0}, "workers must be a whole number"),
        ({"threads": 1.5}, "threads must be a whole number"),
        ({"num_gpus": 2}, "one card"),
        ({"token": ""}, "a token must be"),
    ],
)
def test_wrong_arguments_are_refused_before_ray_is_joined(ray_cluster, arguments, message):
    with pytest.raises(fl.SpecError, match=message):
        WorkerPool(**{"data_roots": "/data", **arguments})
    assert not ray.is_initialized()


def test_the_docstring_is_complete_and_runs(ray_cluster, tmp_path, monkeypatch):
    image_folder(tmp_path / "data/shapes", 16)
    monkeypatch.chdir(tmp_path)
    check_described(WorkerPool)
    check_examples(WorkerPool)
