"""Feedline's service on a Ray cluster."""

from __future__ import annotations

from feedline._frameworks import require

require("ray", "2.49", "ray")

import collections
import contextlib
import math
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from feedline.errors import FeedlineError, SpecError, WaitTimeoutError
from feedline.wire.auth import Gate
from feedline.wire.urls import check_scheme, is_url

__all__ = ["WorkerPool"]

_Path = str | os.PathLike[str]
# A worker takes up to 9 s to finish its requests.
_STOP_SECONDS = 15.0
_RESTART_SECONDS = 2.0
_LINES_IN_ERROR = 10
# The `feedline` command, which stops when its stdin closes. So it ends even with a killed actor.
# The working folder is left out of the path, or a stray random.py there would be imported.
_RUN = """
import sys
sys.path[:] = filter(None, sys.path)
import os, runpy, signal, threading

def watch():
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)

threading.Thread(target=watch, daemon=True).start()
runpy.run_module("feedline_server", run_name="__main__", alter_sys=True)
"""


class WorkerPool:
    """Runs a coordinator and its workers as Ray actors, for Loaders in any process to read from.

    It returns once every worker serves. If a worker's node dies, Ray starts the worker on another
    node, and the Loaders' batches do not change. The pool ends with `close`, with the process that
    made it, or when nothing refers to it any more.

    It calls `ray.init()` if you have not. Each node needs Feedline with its `server` extra, and
    must see the data at the same paths.

    Examples:
        >>> from feedline.ray import WorkerPool
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Resize((32, 32))])
        >>> with WorkerPool(["data"], workers=1, threads=1) as pool:
        ...     with fl.Loader(pipeline, 16, address=pool.address, token=pool.token) as loader:
        ...         print(next(iter(loader))["image"].shape)
        (16, 32, 32, 3)

    Args:
        data_roots: The folders, or the starts of URLs, that Loaders may read.
        workers: How many workers to spread over the cluster. The default is one on each node that
            has CPUs, and the resources that a worker needs.
        threads: The threads of each worker. By default a worker uses all its node's cores.
        num_cpus: The CPUs that Ray reserves for each worker. The default is `threads`, or none if
            that is not given, which leaves the CPUs for Ray to give to the trainers.
        num_gpus: The GPUs that Ray reserves for each worker: 1, or a fraction to share a card.
            With any, the worker decodes on the card.
        resources: Ray's custom resources that each worker needs. Use them to choose the nodes.
        shared_index: A folder or URL that holds the index for all hosts. The default is this
            process's `FEEDLINE_SHARED_INDEX`.
        allow_modules: The modules whose data sets and functions Loaders may run.
        env: More variables for the workers. Each flag of `feedline worker` has one, such as
            `FEEDLINE_CACHE_BYTES`.
        token: What Loaders must present. The default is random.
        wait_for_nodes: Whether to wait for the cluster to grow, as under an autoscaler. Otherwise
            a cluster that is too small for the workers is an error at once.
        timeout: The longest wait for the workers to start, in seconds.

    Raises:
        SpecError: An argument is wrong, or the cluster is too small.
        WaitTimeoutError: Some workers have not started in time, as when their resources are in use.
        FeedlineError: A worker could not start. The message has its node and its last output.
    """

    def __init__(
        self,
        data_roots: _Path | Iterable[_Path],
        workers: int | None = None,
        *,
        threads: int | None = None,
        num_cpus: float | None = None,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
        shared_index: _Path | None = None,
        allow_modules: str | Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        token: str | None = None,
        wait_for_nodes: bool = False,
        timeout: float = 300.0,
    ) -> None:
        roots = [data_roots] if isinstance(data_roots, str | os.PathLike) else list(data_roots)
        if not roots:
            raise SpecError("data_roots is empty; name the folders or URLs that Loaders may read")
        for name, count in (("workers", workers), ("threads", threads)):
            if count is not None:
                _check_count(name, count)
        if not 0 <= num_gpus <= 1:
            raise SpecError(f"a worker uses one card, so num_gpus must be 0 to 1, not {num_gpus}")
        self._token = secrets.token_hex(16) if token is None else token
        self._admin_token = secrets.token_hex(16)
        Gate({"trainer": self._token})  # Refuses an empty token, which the server takes for none.
        self._num_cpus = (threads or 0) if num_cpus is None else num_cpus
        self._num_gpus, self._resources = num_gpus, dict(resources or {})
        self._wait_for_nodes, self._timeout = wait_for_nodes, timeout

        modules = [allow_modules] if isinstance(allow_modules, str) else allow_modules
        self._flags = [f"--data-root={_absolute(root)}" for root in roots]
        self._flags += [f"--allow-module={name}" for name in modules]
        self._flags += [f"--threads={threads}"] if threads else []
        # Tokens go in variables, as other users can read a process's arguments.
        tokens = {"FEEDLINE_TOKEN": self._token, "FEEDLINE_WORKER_TOKEN": secrets.token_hex(16)}
        self._variables = {"FEEDLINE_DEVICE": "cuda" if num_gpus else "cpu"}
        if shared_index := shared_index or os.environ.get("FEEDLINE_SHARED_INDEX"):
            self._variables["FEEDLINE_SHARED_INDEX"] = _absolute(shared_index)
        self._variables |= {name: str(value) for name, value in (env or {}).items()} | tokens

        if not ray.is_initialized():
            ray.init()
        self._coordinator: Any = None
        self._workers: list[Any] = []
        homes = [None] * workers if workers else [node for node, room in self._room() if room]
        homes = homes or [None]
        self._check_room(len(homes))
        try:
            self._start_coordinator(tokens | {"FEEDLINE_ADMIN_TOKEN": self._admin_token})
            self._add_workers(homes, self._coordinator)
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        """The `address` for Loaders. It stays the same for as long as the pool runs."""
        return self._address

    @property
    def token(self) -> str:
        """The `token` for Loaders."""
        return self._token

    @property
    def admin_token(self) -> str:
        """The `token` for `feedline.Admin`, `feedline admin` and `feedline top`."""
        return self._admin_token

    @property
    def workers(self) -> int:
        """How many workers the pool keeps, with any that Ray is starting again."""
        return len(self._workers)

    def resize(self, workers: int) -> None:
        """Adds workers, or stops the newest, and returns when that is done.

        Running Loaders go on with the same batches. If the new workers cannot start, it raises as
        the constructor does, and the pool stays as it was.

        Args:
            workers: How many workers the pool is to have.
        """
        _check_count("workers", workers)
        if self._coordinator is None:
            raise SpecError("this WorkerPool is closed; make a new one")
        if workers > self.workers:
            self._check_room(workers)
            self._add_workers([None] * (workers - self.workers))
        else:
            self._workers, leaving = self._workers[:workers], self._workers[workers:]
            _stop(leaving)

    def close(self) -> None:
        """Stops the workers and the coordinator. The end of a `with` block does this too."""
        workers, coordinator = self._workers, self._coordinator
        self._workers, self._coordinator = [], None
        # After ray.shutdown() the actors have ended, and a call would start a new cluster.
        if coordinator is not None and ray.is_initialized():
            _stop(workers)
            _stop([coordinator])

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _needs(self) -> dict[str, float]:
        needs = {"CPU": self._num_cpus, "GPU": self._num_gpus, **self._resources}
        return {name: amount for name, amount in needs.items() if amount}

    def _room(self) -> list[_Room]:
        """Counts resources that are in use too, as they may be freed."""

        def fitting(has: Mapping[str, float]) -> float:
            # Rounded first, or 0.3 would hold 0.1 only twice.
            counts = [round(has.get(name, 0) / each, 6) // 1 for name, each in self._needs.items()]
            return min(counts, default=math.inf) if has.get("CPU") else 0

        return [_Room(node, fitting(has)) for node, has in _live_nodes().items()]

    def _check_room(self, workers: int) -> None:
        room = sum(each.workers for each in self._room())
        if room < workers and not self._wait_for_nodes:
            raise SpecError(
                f"the Ray cluster has room for {room:g} of {workers} workers, as each needs "
                f"{_listed(self._needs) or 'a node with CPUs'}, and its nodes have "
                f"{self._among(ray.cluster_resources())} in all. Ask for fewer or smaller workers, "
                "add nodes, or pass wait_for_nodes=True if an autoscaler adds them"
            )

    def _among(self, resources: Mapping[str, float]) -> str:
        return _listed({name: resources.get(name, 0) for name in self._needs or ["CPU"]})

    def _start_coordinator(self, variables: Mapping[str, str]) -> None:
        # The pool ends with this node anyway, so here the coordinator never needs a new address.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        finding = ray.remote(_free_address).options(num_cpus=0, scheduling_strategy=here).remote()
        self._address: str = ray.get(finding)
        self._coordinator = _Actor.options(num_cpus=0, scheduling_strategy=here).remote(
            ["coordinator"], variables, self._address
        )

    def _add_workers(self, homes: Sequence[str | None], *starting: Any) -> None:
        """Starts one on each node, and waits for `starting` too. For None, Ray chooses."""
        arguments = ["worker", f"--coordinator={self._address}", *self._flags]
        options: dict[str, Any] = {"num_cpus": self._num_cpus, "num_gpus": self._num_gpus}
        # Ray may put an actor that reserves nothing at all on any node, whatever its strategy.
        options["memory"] = 1 << 20
        # A head with no CPUs is meant to do no work, but Ray puts there what reserves none.
        if spared := [node for node, has in _live_nodes().items() if not has.get("CPU")]:
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(spared)})"}
        added = []
        try:
            for home in homes:
                # Soft, so that it starts elsewhere if that node dies.
                place = NodeAffinitySchedulingStrategy(home, soft=True) if home else "SPREAD"
                actor = _Actor.options(
                    resources=self._resources, scheduling_strategy=place, **options
                )
                added.append(actor.remote(arguments, self._variables))
            self._wait_for(added, starting)
        except BaseException:
            # Not _stop, which would wait for those that Ray has found no place for.
            for each in added:
                ray.kill(each)
            raise
        self._workers += added

    def _wait_for(self, workers: Sequence[Any], others: Sequence[Any]) -> None:
        deadline = time.monotonic() + self._timeout
        actors = [*others, *workers]
        waiting = [each.wait_ready.options(max_task_retries=-1).remote() for each in actors]
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=max(0.0, deadline - time.monotonic()))
            if not ready:
                raise WaitTimeoutError(
                    f"waited {self._timeout:g} s for {min(len(waiting), len(workers))} of "
                    f"{len(workers)} workers to start. Each needs "
                    f"{_listed(self._needs) or 'a node with CPUs'}, and the Ray cluster has "
                    f"{self._among(ray.available_resources())} free. Free more, ask for less, or "
                    "raise timeout"
                )
            try:
                ray.get(ready)
            except RayError as error:
                if isinstance(error, RayTaskError) and isinstance(error.cause, FeedlineError):
                    raise error.cause from None
                raise FeedlineError(
                    "Ray could not start an actor of the pool. Each node needs Feedline with its "
                    f'"server" extra. {error}'
                ) from None


class _Room(NamedTuple):
    node: str
    workers: float


class FeedlineServer:
    """An actor that keeps one `feedline` command running. Ray shows this name in its logs."""

    def __init__(
        self, arguments: Sequence[str], variables: Mapping[str, str], listen: str | None = None
    ) -> None:
        self._listen = listen or _on_this_node(0)
        self._arguments = [*arguments, f"--listen={self._listen}"]
        self._variables = {**os.environ, **variables}
        self._first_start: Future[None] = Future()
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._process = self._start()
        threading.Thread(target=self._keep_running, daemon=True).start()

    def wait_ready(self) -> None:
        self._first_start.result()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
        self._process.terminate()
        self._process.wait()

    def _start(self) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [sys.executable, "-c", _RUN, *self._arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._variables,
            errors="replace",
        )

    def _keep_running(self) -> None:
        while True:
            with self._process as process:
                last_lines = self._relay(process.stdout or ())
            if not self._first_start.done():
                self._first_start.set_exception(
                    FeedlineError(
                        f"the {self._arguments[0]} on {self._listen.rpartition(':')[0]} could not "
                        f"start, and ended with status {process.returncode}:\n{last_lines}"
                    )
                )
            self._stopping.wait(_RESTART_SECONDS)
            with self._lock:
                if self._stopping.is_set():
                    return
                self._process = self._start()

    def _relay(self, output: Iterable[str]) -> str:
        """Copies the output to Ray's log until it ends, and returns the last of it."""
        last: collections.deque[str] = collections.deque(maxlen=_LINES_IN_ERROR)
        for line in output:
            if not line.startswith("ready: "):
                last.append(line)
                print(line, end="", file=sys.stderr, flush=True)
            elif not self._first_start.done():
                self._first_start.set_result(None)
        return "".join(last).strip()


# It has two threads, so that `stop` is answered during a `wait_ready`.
_Actor: Any = ray.remote(max_restarts=-1, max_concurrency=2)(FeedlineServer)


def _stop(actors: Sequence[Any]) -> None:
    try:
        if stopping := [each.stop.remote() for each in actors]:
            ray.wait(stopping, num_returns=len(stopping), timeout=_STOP_SECONDS)
    finally:
        for each in actors:
            with contextlib.suppress(RayError):
                ray.kill(each)


def _live_nodes() -> dict[str, dict[str, float]]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _on_this_node(port: int) -> str:
    host = ray.util.get_node_ip_address()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _free_address() -> str:
    """The port is chosen ahead, so that an actor which Ray starts again has the same one."""
    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return _on_this_node(probe.getsockname()[1])


def _absolute(path: _Path) -> str:
    """An actor's working folder is not the caller's."""
    check_scheme(text := os.fspath(path))
    return text if is_url(text) else os.path.abspath(text)


def _check_count(name: str, count: int) -> None:
    if not isinstance(count, int) or count < 1:
        raise SpecError(f"{name} must be a whole number from 1, not {count!r}")


def _listed(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
