"""What a worker process is told by its supervisor."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from feedline.wire.auth import Credentials, Gate
from feedline_server.usercode.policy import Policy

DEFAULT_BUFFER_BYTES = 2 << 30
DEFAULT_GPU_MEMORY = 1 << 30
# With a seek index a thread holds the GIL for up to a tenth of its time, so more would queue.
THREADS_PER_PROCESS = 8


def processes_for(threads: int, cache_bytes: int) -> int:
    """A cache stays in one process, where it needs no parts and so no copy."""
    return 1 if cache_bytes else -(-threads // THREADS_PER_PROCESS)


@dataclass(frozen=True)
class WorkerSettings:
    coordinator: str
    listen: str
    data_roots: tuple[str, ...]
    threads: int
    name: str | None = None
    advertise: str | None = None
    device: str = "auto"
    gpu_memory: int = DEFAULT_GPU_MEMORY
    marks_bytes: int = 1 << 30
    buffer_bytes: int = DEFAULT_BUFFER_BYTES
    cache_bytes: int = 0
    disk_cache_bytes: int = 4 << 30
    code: Policy = field(default_factory=Policy)
    gate: Gate = field(default_factory=Gate)
    # For registering with the coordinator.
    credentials: Credentials = field(default_factory=Credentials)
    # What trainers check its certificate against, if not its address.
    tls_name: str = ""
    is_private: bool = False
    is_restart: bool = False
    log_level: str = "info"
    log_format: str = "text"

    def divided(self, number: int, count: int) -> WorkerSettings:
        """For one of the processes that share its threads and memory, for the GIL's sake."""
        return replace(
            self,
            threads=(self.threads + number) // count,
            buffer_bytes=self.buffer_bytes // count,
            gpu_memory=self.gpu_memory // count,
            marks_bytes=self.marks_bytes // count,
        )
