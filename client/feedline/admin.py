"""The operator's view of a coordinator."""

from __future__ import annotations

import os
import time
from typing import Any

import grpc
from google.protobuf.message import Message

from feedline.errors import SpecError, UnavailableError, WaitTimeoutError
from feedline.v1 import admin_pb2, admin_pb2_grpc
from feedline.wire import status
from feedline.wire.auth import Credentials, Tls
from feedline.wire.replicas import Replicas

__all__ = ["Admin"]
_RETRY_SECONDS = 0.05


class Admin:
    """Lists a service's jobs and workers, moves shards, and drains workers.

    Results are plain dicts and lists. Every call is safe to repeat. A change that cannot be made
    raises `RefusedError`, and leaves everything as it was.

    Examples:
        Start a service to try it on. With a running service, you need only its address.

        >>> import subprocess, sys
        >>> serve = "-m feedline_server serve --listen 127.0.0.1:0 --data-root data".split()
        >>> server = subprocess.Popen([sys.executable, *serve], stdout=subprocess.PIPE, text=True)
        >>> address = server.stdout.readline().split()[-1]

        Drain a worker, and then let it serve again.

        >>> with fl.Admin(address) as admin:
        ...     name = admin.workers()[0]["name"]
        ...     print(admin.drain(name, wait=True)["state"])
        ...     worker = admin.undrain(name)
        drained
        >>> server.terminate()
        >>> _ = server.communicate()

    Args:
        address: The coordinator's `HOST:PORT` or `unix:PATH`. If it has replicas, list their
            addresses with commas between them.
        token: The server's admin token. The default is `FEEDLINE_ADMIN_TOKEN`.
        tls: The certificates. The default is from `FEEDLINE_TLS_CA`, `_CERT` and `_KEY`.
        timeout: The longest that a call may take, in seconds. With a list of replicas, this
            includes the wait for them to elect a leader.
    """

    def __init__(
        self,
        address: str,
        token: str | None = None,
        *,
        tls: Tls | None = None,
        timeout: float = 30.0,
    ) -> None:
        self._address = address
        self._timeout = timeout
        self._credentials = Credentials(
            token or os.environ.get("FEEDLINE_ADMIN_TOKEN"), tls or Tls.from_environment()
        )
        self._replicas = Replicas(address, self._credentials)

    def jobs(self) -> list[dict[str, Any]]:
        """Returns a dict for each job, with its `name`, its sizes, and its `ranks`.

        Each rank that has joined has a `host`, its last reported `progress`, and a `state`. The
        state is `"live"`, `"silent"` (frozen or cut off), `"gone"` (disconnected) or `"left"`.
        """
        return list(self._call("ListJobs", admin_pb2.ListJobsRequest)["jobs"])

    def workers(self) -> list[dict[str, Any]]:
        """Returns a dict for each worker, with its `name`, its `state` and a `report` of its load.

        The state is `"serving"`, `"draining"`, `"drained"` or `"away"`.
        """
        return list(self._call("ListWorkers", admin_pb2.ListWorkersRequest)["workers"])

    def assignment(self, job: str) -> dict[str, Any]:
        """Returns a job's `shards`, each with its `rank` and `workers`, and the job's `moves`.

        The shards are shown as they will be once all the moves have started.

        Args:
            job: The job's name, as `jobs` lists it.
        """
        return self._call("GetAssignment", admin_pb2.JobRequest, job=job)

    def reassign(
        self, job: str, shard: int, *, rank: int | None = None, worker: str | None = None
    ) -> dict[str, Any]:
        """Moves a shard to a rank, or pins it to a worker. The global batches do not change.

        Args:
            job: The job's name, as `jobs` lists it.
            shard: The shard's number, from 0.
            rank: The rank that gets the shard. The move is refused if that rank's batches would
                grow past the job's `max_batch_size`. Give either this or `worker`.
            worker: The name of the worker that makes the shard, for as long as it serves.

        Returns:
            A dict in which `changed` is false if the shard was already there. For a move to a
                rank, `start` has the epoch and step at which the move takes effect.
        """
        if (rank is None) == (worker is None):
            raise SpecError("give either a rank or a worker to move the shard to")
        request = admin_pb2.ReassignRequest
        return self._call("Reassign", request, job=job, shard=shard, rank=rank, worker=worker)

    def rebalance(self, job: str) -> dict[str, Any]:
        """Moves each shard back to its original rank, and removes the pins.

        Args:
            job: The job's name, as `jobs` lists it.

        Returns:
            A dict like that of `reassign`.
        """
        return self._call("Rebalance", admin_pb2.JobRequest, job=job)

    def drain(self, worker: str, wait: bool = False, *, force: bool = False) -> dict[str, Any]:
        """Takes a worker's shards away, so that it can be stopped.

        The worker finishes its current requests. It stays drained if it restarts.

        Args:
            worker: The worker's name, as `workers` lists it.
            wait: Whether to return only once no trainer is reading from the worker.
            force: Whether to drain it even if that leaves running jobs with no worker.

        Returns:
            The worker's dict, as `workers` gives it.
        """
        request = admin_pb2.DrainRequest
        return self._call("Drain", request, worker=worker, wait=wait, force=force)

    def undrain(self, worker: str) -> dict[str, Any]:
        """Lets a drained worker serve again.

        Args:
            worker: The worker's name, as `workers` lists it.

        Returns:
            The worker's dict, as `workers` gives it.
        """
        return self._call("Undrain", admin_pb2.UndrainRequest, worker=worker)

    def close(self) -> None:
        """Closes the connection. The end of a `with` block does this too."""
        self._replicas.close()

    def __enter__(self) -> Admin:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request_type: type[Message], **fields: Any) -> dict[str, Any]:
        try:
            request = request_type(**fields)
        except (TypeError, ValueError) as error:
            raise SpecError(f"{fields} is not a valid request: {error}") from None
        try:
            reply = self._ask_leader(method, request)
        except grpc.RpcError as failure:
            cause = status.from_rpc(failure)
            if failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                waited = f"{request_type.__name__} at {self._address}"
                raise WaitTimeoutError(f"waited {self._timeout:g} s for {waited}") from None
            if isinstance(cause, UnavailableError):
                cause = UnavailableError(f"no coordinator answers at {self._address}: {cause}")
            raise cause from None
        return dict(_plain(reply))

    def _ask_leader(self, method: str, request: Message) -> Any:
        """With several replicas, it waits out an election."""
        replicas, deadline = self._replicas, time.monotonic() + self._timeout
        while True:
            replicas.find_listening(deadline)
            call = getattr(admin_pb2_grpc.AdminStub(replicas.channel), method)
            try:
                timeout = max(deadline - time.monotonic(), 0.0)
                return call(request, timeout=timeout, metadata=self._credentials.metadata)
            except grpc.RpcError as failure:
                may_pass = isinstance(status.from_rpc(failure), UnavailableError)
                if not may_pass or len(replicas) == 1 or time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_SECONDS)


def _plain(value: Any) -> Any:
    # Not MessageToDict, which turns 64-bit numbers into strings.
    if isinstance(value, Message):
        return {name: _plain(getattr(value, name)) for name in value.DESCRIPTOR.fields_by_name}
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "items"):
        return {key: _plain(item) for key, item in sorted(value.items())}
    return [_plain(item) for item in value]
