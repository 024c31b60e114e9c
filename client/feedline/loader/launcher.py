"""Finds this process's rank, and its share of the host, from whatever started it."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import NamedTuple

from feedline.errors import SpecError
from feedline.loader import slurm
from feedline.loader.slurm import whole_number
from feedline.wire import channel

# The innermost launcher comes first: torchrun under srun sets both pairs.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("DMLC_WORKER_ID", "DMLC_NUM_WORKER"),
    ("DMLC_RANK", "DMLC_NUM_WORKER"),
    ("DMLC_TASK_ID", "DMLC_NUM_WORKER"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# Those of torchrun, DeepSpeed, Open MPI, and MPICH or Intel MPI.
_LOCAL_VARIABLES = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("LOCAL_RANK", "LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Other launchers' variables, each with the value above which it shows that there are several ranks.
_SIGNS_OF_RANKS = {
    "HOROVOD_SIZE": 1,
    "MV2_COMM_WORLD_SIZE": 1,
    "LOCAL_WORLD_SIZE": 1,
    "LOCAL_RANK": 0,
    "PMIX_RANK": 0,
}
_REMEDY = "pass rank= and world_size="


class Rank(NamedTuple):
    rank: int
    world_size: int
    # Where they were learnt.
    source: str
    # What the user should be warned of.
    doubt: str = ""


class HostShare(NamedTuple):
    """This process's part of its host."""

    local_rank: int
    # How many ranks share the cores that it may use.
    sharers: int
    # Its own cores, where the launcher tells. They take the place of `sharers`.
    cores: int | None
    source: str


def resolve_rank(rank: int | None, world_size: int | None) -> Rank:
    """Completes the arguments. A guess here would repeat or lose samples, so there is none."""
    if rank is None and world_size == 1:
        rank = 0
    found = Rank(0, 1, "the arguments")
    if rank is None or world_size is None:
        launched = _from_torch() or _from_environment()
        if launched is None and (rank, world_size) != (None, None):
            raise SpecError("pass both rank and world_size, or neither")
        found = launched or Rank(0, 1, "the absence of a launcher", _doubt_of_being_alone())
        rank = found.rank if rank is None else rank
        world_size = found.world_size if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise SpecError(f"rank {rank} is not one of the {world_size} ranks, which count from 0")
    return found._replace(rank=rank, world_size=world_size)


def host_share() -> HostShare:
    for names in _LOCAL_VARIABLES:
        rank, count = map(whole_number, names)
        if rank is not None and count:
            return HostShare(rank, count, _bound_cores(count, names[0]), names[1])
    local_rank, task = whole_number("LOCAL_RANK"), whole_number("SLURM_LOCALID")
    is_task = task is not None and not (slurm.is_lone_script() or slurm.may_be_lone_shell())
    tasks = (slurm.tasks_on_node() or 1) if is_task else 1
    if tasks > 1:
        cores = slurm.cores_of_task(tasks) or _bound_cores(tasks, "SLURM_LOCALID")
        return HostShare(local_rank or task or 0, tasks, cores, "Slurm's variables")
    count, source = _ranks_on_host(local_rank)
    if local_rank is None and (found := _from_torch()):  # As under torch.multiprocessing.
        local_rank = found.rank % count
    return HostShare(local_rank or task or 0, count, None, source)


def _ranks_on_host(local_rank: int | None) -> tuple[int, str]:
    """For launchers that do not state it, such as Lightning and torch.multiprocessing."""
    found = _from_torch()
    rank = found.rank if found else whole_number("RANK")
    world_size = found.world_size if found else whole_number("WORLD_SIZE") or 1
    node, master = whole_number("NODE_RANK"), os.environ.get("MASTER_ADDR")
    if world_size == 1:
        return 1, "the absence of other ranks"
    with contextlib.suppress(SpecError):
        if master and channel.is_local(f"{master}:0"):
            return world_size, "the world size, as MASTER_ADDR is this host"
    if local_rank is None:
        return 1, "the absence of LOCAL_RANK"
    if node and rank is not None and rank > local_rank:
        return max((rank - local_rank) // node, local_rank + 1), "NODE_RANK and LOCAL_RANK"
    torch = sys.modules.get("torch")
    if cards := torch and torch.cuda.device_count():
        return max(min(world_size, cards), local_rank + 1), "the number of GPUs"
    return world_size, "the world size"


def _bound_cores(local_ranks: int, variable: str) -> int | None:
    """Its part of the launcher's cores, if that has bound each rank to fewer than its own."""
    is_parent_the_launcher = variable != "LOCAL_RANK" or "TORCHELASTIC_RUN_ID" in os.environ
    with contextlib.suppress(OSError, AttributeError):
        own, launchers = os.sched_getaffinity(0), os.sched_getaffinity(os.getppid())
        if is_parent_the_launcher and own < launchers:
            return -(-len(launchers) // local_ranks)
    return None


def _from_torch() -> Rank | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size(), "torch.distributed")
    return None


def _from_environment() -> Rank | None:
    present = {name for pair in _VARIABLES for name in pair if os.environ.get(name)}
    if slurm.is_lone_script() or slurm.may_be_lone_shell():
        present = {name for name in present if not name.startswith("SLURM_")}
    if slurm.may_be_lone_shell() and "MPI_LOCALRANKID" not in os.environ:
        present -= {"PMI_RANK", "PMI_SIZE"}  # With no mpiexec, they are the shell's, from srun.
    for pair in _VARIABLES:
        if present.issuperset(pair):
            found = Rank(_number(pair[0]), _number(pair[1]), " and ".join(pair))
            return found._replace(doubt=_doubt_of_export(found, present) if "RANK" in pair else "")
        if present.intersection(pair) and not any(
            present.issuperset(other) for other in _VARIABLES if set(other) & set(pair)
        ):
            given, missing = pair if pair[0] in present else pair[::-1]
            raise SpecError(
                f"{given} is set but {missing} is not; set both, or pass rank and world_size"
            )
    return None


def _doubt_of_export(found: Rank, present: set[str]) -> str:
    """A script may export RANK once for all its tasks. Launchers that set it set LOCAL_RANK too."""
    if "LOCAL_RANK" in os.environ:
        return ""
    taken = f"this process is taken as rank {found.rank} of {found.world_size}, from {found.source}"
    for pair in _VARIABLES[1:]:
        if present.issuperset(pair):
            rank, size = map(whole_number, pair)
            if (size or 1) == 1 or (rank, size) == found[:2]:
                break
            return (
                f"{taken}, but {' and '.join(pair)} give rank {rank} of {size}. If every task has "
                f"the same RANK, samples are lost and repeated: set it in each task, or {_REMEDY}"
            )
    if slurm.is_lone_script() and found.rank == 0 and found.world_size > 1:
        return (
            f"{taken}, in a Slurm script and not under srun. If no other rank runs, it gets only "
            f"its own part of the samples: start it with srun, or {_REMEDY}"
        )
    return ""


def _doubt_of_being_alone() -> str:
    remedy = f"gets all the samples; if it is one of several ranks, {_REMEDY}"
    for name, alone in _SIGNS_OF_RANKS.items():
        if (value := whole_number(name) or 0) > alone:
            return f"{name}={value}, but nothing gives this process a rank, so it {remedy}"
    tasks = whole_number("SLURM_STEP_NUM_TASKS") or whole_number("SLURM_NTASKS") or 1
    if tasks == 1 or slurm.is_lone_script() or not slurm.may_be_lone_shell():
        return ""
    return (
        f"this process seems to run alone, in the shell of `srun --pty` with {tasks} tasks, "
        f"so it {remedy}"
    )


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise SpecError(f"{name}={os.environ[name]!r} is not a whole number") from None
