"""A real Ray cluster on loopback: a head with no CPUs, and two nodes with two each.

Tests under tests/ray/ have the fixture `ray_cluster`. What Ray's tasks and actors print is in the
session's folder under RAY_TMPDIR, as copying it to the tests takes seconds of CPU time.
"""

import contextlib
import os
import secrets
import signal
import socket
import tempfile
from unittest import mock

import psutil
import pytest
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray.cluster_utils import Cluster

from support import has_ended, wait_until

NODES, CPUS_OF_NODE = 2, 2
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds its address by the route to 8.8.8.8, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    # A killed node is noticed in a second. A slow one still has 10 s for each answer.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "200",
    # Other tests use this machine's memory and cores too.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
}
_NODE = {
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 80 << 20,
    # On a node that has TPUs, Ray asks Google's metadata server about them.
    "resources": {"TPU": 0},
}


class RayCluster:
    """`address` is for `ray.init` and `--ray`. Child processes have the variables that it needs."""

    def __init__(self):
        self._cluster = Cluster()
        self._nodes = {}

    def start(self):
        # Even with the dashboard and usage reports off, this process asks three clouds' metadata
        # servers where it runs, and reports that reports are off. No setting leaves it out.
        with mock.patch.object(Node, "start_api_server", autospec=True):
            self._add(
                num_cpus=0, include_dashboard=False, include_log_monitor=False, no_monitor=True
            )
        self.address = self._cluster.address

    def replenish(self):
        while len(self._nodes) < NODES:
            node = self._add(num_cpus=CPUS_OF_NODE)
            self._nodes[node.node_id] = node

    def processes(self, node_id=None):
        """All that runs on one of the nodes with CPUs, or on the whole cluster."""
        nodes = [self._nodes[node_id]] if node_id else self._cluster.list_all_nodes()
        found = []
        for node in nodes:
            for started in (each for kind in node.all_processes.values() for each in kind):
                with contextlib.suppress(psutil.NoSuchProcess):
                    parent = psutil.Process(started.process.pid)
                    found += [parent, *parent.children(recursive=True)]
        return [each for each in found if not has_ended(each)]

    def node_ids(self):
        return list(self._nodes)

    def kill_node(self, node_id):
        """As by a power cut. The next test gets a new node in its place."""
        kill(self.processes(node_id))
        self._cluster.remove_node(self._nodes.pop(node_id), allow_graceful=False)

    def close(self):
        kill(self.processes())
        self._cluster.shutdown()

    def _add(self, **options):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            # Torch's store would ask the name server what 127.0.0.1 is called.
            with mock.patch.dict(os.environ, RES_OPTIONS="attempts:0"):
                return self._cluster.add_node(**_NODE, **options)
        finally:
            signal.signal(signal.SIGTERM, handler)


def kill(processes):
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    wait_until(lambda: all(map(has_ended, processes)))


@pytest.fixture(scope="session")
def shared_ray_cluster():
    # Not under tmp_path, which is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder,
        pytest.MonkeyPatch.context() as patch,
        socket.socket() as no_api_server,
    ):
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        # It refuses at once. With no address, each Ray Train run would wait 12 s for one.
        no_api_server.bind(("127.0.0.1", 0))
        own["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{no_api_server.getsockname()[1]}"
        for name, value in (_VARIABLES | own).items():
            patch.setenv(name, value)
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)  # It was read at the import.
        with contextlib.closing(RayCluster()) as cluster:
            cluster.start()
            # So that no `ray.init()` starts a cluster of its own, with none of this care.
            patch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster


@pytest.fixture
def ray_cluster(shared_ray_cluster):
    """The whole cluster. This process is not connected to it, before the test or after."""
    shared_ray_cluster.replenish()
    handler = signal.getsignal(signal.SIGTERM)
    yield shared_ray_cluster
    ray.shutdown()
    signal.signal(signal.SIGTERM, handler)
