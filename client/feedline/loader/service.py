"""The way to a coordinator: one at an address, or the private server."""

from __future__ import annotations

import time
from typing import Any

import grpc

from feedline.errors import UnavailableError, WaitTimeoutError
from feedline.loader.embedded import PrivateServer
from feedline.v1 import coordinator_pb2, coordinator_pb2_grpc, pipeline_pb2, worker_pb2
from feedline.v1.worker_pb2_grpc import WorkerStub
from feedline.wire import status
from feedline.wire.auth import Credentials
from feedline.wire.channel import connect, host_name, resolve
from feedline.wire.replicas import Replicas

_RETRY_SECONDS = 0.03


class Service:
    def __init__(self, address: str | None, credentials: Credentials) -> None:
        self._private = None
        if address is None:
            self._private = PrivateServer.acquire()
            address, credentials = self._private.address, Credentials()
        self.address = address
        self.credentials = credentials
        # For each host, the times of the data set's files when this Loader first saw them.
        self.stamps: dict[str, str] = {}
        self.replicas = Replicas(address, credentials)

    @property
    def coordinator(self) -> coordinator_pb2_grpc.CoordinatorStub:
        return coordinator_pb2_grpc.CoordinatorStub(self.replicas.channel)

    def keep_running(self) -> None:
        if self._private is not None:
            self._private.keep_running()

    def connect_to(self, worker: coordinator_pb2.Endpoint) -> grpc.Channel:
        return connect(resolve(worker.address, self.replicas.address), self.credentials)

    def describe(self, pipeline: pipeline_pb2.Pipeline, timeout: float) -> worker_pb2.Description:
        """Asks the nearest worker that answers, waiting for the service to come up."""
        deadline = time.monotonic() + timeout
        waited_for = f"the coordinator at {self.address}"
        while time.monotonic() < deadline:
            self.keep_running()
            try:
                request = coordinator_pb2.FindWorkersRequest(host=host_name())
                workers = self._call(self.coordinator.FindWorkers, request, deadline).workers
            except UnavailableError as error:
                self.replicas.try_next()
                if time.monotonic() < deadline:
                    waited_for = f"the coordinator at {self.address}: {error}"
            else:
                waited_for = f"a worker: the coordinator at {self.address} has none that serves"
                for worker in workers:
                    try:
                        return self._describe_at(worker, pipeline, deadline)
                    except UnavailableError as error:
                        waited_for = f"worker {worker.name} to open the data set: {error}"
            time.sleep(_RETRY_SECONDS)
        raise WaitTimeoutError(f"waited {timeout:g} s for {waited_for}")

    def close(self) -> None:
        self.replicas.close()
        if self._private is not None:
            self._private.release()

    def _describe_at(
        self, worker: coordinator_pb2.Endpoint, pipeline: pipeline_pb2.Pipeline, deadline: float
    ) -> worker_pb2.Description:
        with self.connect_to(worker) as channel:
            request = worker_pb2.DescribeRequest(pipeline=pipeline)
            reply: worker_pb2.Description = self._call(
                WorkerStub(channel).Describe, request, deadline
            )
            self.stamps[worker.host] = reply.stamp
            return reply

    def _call(self, method: Any, request: Any, deadline: float) -> Any:
        try:
            timeout = max(0.0, deadline - time.monotonic())
            return method(request, timeout=timeout, metadata=self.credentials.metadata)
        except grpc.RpcError as error:
            raise status.from_rpc(error) from None
