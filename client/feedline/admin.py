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
    """Lists jobs and workers, and moves shards. Results are plain dicts and lists.

    Every call is safe to repeat. One that cannot be made raises `RefusedError` and changes nothing.
    `address` may list a coordinator's replicas, with commas. `token` defaults to
    FEEDLINE_ADMIN_TOKEN.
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
        """Each job, with its ranks' progress."""
        return list(self._call("ListJobs", admin_pb2.ListJobsRequest)["jobs"])

    def workers(self) -> list[dict[str, Any]]:
        """Each worker, with its state and load."""
        return list(self._call("ListWorkers", admin_pb2.ListWorkersRequest)["workers"])

    def assignment(self, job: str) -> dict[str, Any]:
        """Each shard's rank and workers, once all the job's moves have started."""
        return self._call("GetAssignment", admin_pb2.JobRequest, job=job)

    def reassign(
        self, job: str, shard: int, *, rank: int | None = None, worker: str | None = None
    ) -> dict[str, Any]:
        """Gives a shard to a rank, or pins it to a worker. The result says where that starts."""
        if (rank is None) == (worker is None):
            raise SpecError("give either a rank or a worker to move the shard to")
        request = admin_pb2.ReassignRequest
        return self._call("Reassign", request, job=job, shard=shard, rank=rank, worker=worker)

    def rebalance(self, job: str) -> dict[str, Any]:
        """Returns each shard to its first rank, and removes the pins."""
        return self._call("Rebalance", admin_pb2.JobRequest, job=job)

    def drain(self, worker: str, wait: bool = False, *, force: bool = False) -> dict[str, Any]:
        """Takes a worker's shards away. The last worker of running jobs needs `force`."""
        request = admin_pb2.DrainRequest
        return self._call("Drain", request, worker=worker, wait=wait, force=force)

    def undrain(self, worker: str) -> dict[str, Any]:
        """Lets a drained worker serve again."""
        return self._call("Undrain", admin_pb2.UndrainRequest, worker=worker)

    def close(self) -> None:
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
