"""Finds this process's rank, and its share of the host, from what its launcher has set."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from feedline.errors import SpecError
from feedline.wire import channel

# In slurm.h, the steps of a batch script and of salloc's shell are above this, or signed below 0.
_LAST_NORMAL_STEP = 0xFFFFFFF0


def is_lone_script() -> bool:
    """A batch script, or salloc's shell, is one process, whatever it has reserved."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    if not step:
        return bool(os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID"))
    return not step.isdecimal() or int(step) > _LAST_NORMAL_STEP


def may_be_lone_shell() -> bool:
    """Under `srun --pty bash` only task 0 has a terminal, and the other tasks' shells end at once.

    Under `srun --pty python train.py` they all run, so what the task was started with decides.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    task = os.environ.get("SLURM_TASK_PID", "")
    if task == str(os.getpid()):
        return False
    with contextlib.suppress(OSError, ValueError):
        parent = Path(f"/proc/{int(task)}/stat").read_bytes().rpartition(b")")[2].split()[1]
        if Path(f"/proc/{int(parent)}/comm").read_bytes().startswith(b"slurmstepd"):
            words = os.fsdecode(Path(f"/proc/{int(task)}/cmdline").read_bytes()).split("\0")[:-1]
            runs_script = any(not word.startswith("-") for word in words[1:])
            return not runs_script
    return True


def tasks_on_node() -> int | None:
    """From a list such as "4(x2),3", which has a count for each node."""
    for name in ("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"):
        node = whole_number("SLURM_NODEID") or 0
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, "")):
            node -= int(repeats or 1)
            if node < 0 or name == "SLURM_NTASKS_PER_NODE":
                return int(count)
    return None


def cores_of_task(tasks: int) -> int | None:
    if cores := whole_number("SLURM_CPUS_PER_TASK"):
        return cores
    masks = re.findall(r"0x[0-9a-fA-F]+", os.environ.get("SLURM_CPU_BIND_LIST", ""))
    if len(masks) > (task := whole_number("SLURM_LOCALID") or 0):
        return -(-int(masks[task], 16).bit_count() // masks.count(masks[task]))
    cores = whole_number("SLURM_CPUS_ON_NODE")
    return cores and -(-cores // tasks)


def whole_number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


# The innermost launcher comes first: torchrun under srun sets both pairs.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("DMLC_WORKER_ID", "DMLC_NUM_WORKER"),
    ("DMLC_RANK", "DMLC_NUM_WORKER"),
    ("DMLC_TASK_ID", "DMLC_NUM_WORKER"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
# Those of torchrun, DeepSpeed, Horovod, Open MPI, MVAPICH, and MPICH or Intel MPI.
_LOCAL_VARIABLES = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("LOCAL_RANK", "LOCAL_SIZE"),
    ("HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Other launchers' variables, each with the value above which it shows that there are several ranks.
_SIGNS_OF_RANKS = {"LOCAL_WORLD_SIZE": 1, "PMIX_RANK": 0, "PALS_RANKID": 0}
# Set by torchrun and by DeepSpeed, which give each process its own RANK.
_SIGNS_OF_INNER_LAUNCHER = ("TORCHELASTIC_RUN_ID", "CROSS_RANK")
# These launchers start Ray's nodes, and never one of a node's workers.
_OUTSIDE_RAY = ("OMPI_", "MV2_", "PMI_", "SLURM_")
_REMEDY = "pass rank= and world_size="


class Rank(NamedTuple):
    rank: int
    world_size: int
    # Where they were learnt.
    source: str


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
        launched = _from_ray_train() or _from_torch() or _from_environment()
        if launched is None and (rank, world_size) != (None, None):
            raise SpecError("pass both rank and world_size, or neither")
        found = launched or _alone()
        rank = found.rank if rank is None else rank
        world_size = found.world_size if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise SpecError(f"rank {rank} is not one of the {world_size} ranks, which count from 0")
    return found._replace(rank=rank, world_size=world_size)


def host_share() -> HostShare:
    if context := _ray_train_context():
        sharers = context.get_local_world_size()
        return HostShare(context.get_local_rank(), sharers, None, "Ray Train")
    for names in _LOCAL_VARIABLES:
        rank, count = map(whole_number, names)
        if rank is not None and count:
            return HostShare(rank, count, _bound_cores(count, names[0]), names[1])
    local_rank, task = whole_number("LOCAL_RANK"), whole_number("SLURM_LOCALID")
    is_task = task is not None and not (is_lone_script() or may_be_lone_shell())
    tasks = (tasks_on_node() or 1) if is_task else 1
    if tasks > 1:
        cores = cores_of_task(tasks) or _bound_cores(tasks, "SLURM_LOCALID")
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


def _ray_train_context() -> Any:
    """None outside a training function. Importing Ray Train would take seconds."""
    if current := sys.modules.get("ray.train.v2.api.train_fn_utils"):
        with contextlib.suppress(RuntimeError):
            return current.get_context()
    # Outside a training function, the older Ray Train's context makes up rank 0 of 1. A trial of
    # Ray Tune has a session too, with no rank.
    older = sys.modules.get("ray.train._internal.session")
    if older and getattr(older.get_session(), "world_rank", None) is not None:
        return sys.modules["ray.train.context"].TrainContext()
    return None


def _from_ray_train() -> Rank | None:
    if not (context := _ray_train_context()):
        return None
    found = Rank(context.get_world_rank(), context.get_world_size(), "Ray Train")
    group = _from_torch() or found
    if group.world_size != found.world_size:
        raise SpecError(
            f"Ray Train makes this process rank {found.rank} of {found.world_size}, but "
            f"torch.distributed rank {group.rank} of {group.world_size}. With the wrong one, "
            f"samples are lost or repeated; {_REMEDY}"
        )
    return group


def _from_environment() -> Rank | None:
    present = {name for pair in _VARIABLES for name in pair if os.environ.get(name)}
    if is_lone_script() or may_be_lone_shell():
        present = {name for name in present if not name.startswith("SLURM_")}
    if may_be_lone_shell() and "MPI_LOCALRANKID" not in os.environ:
        present -= {"PMI_RANK", "PMI_SIZE"}  # With no mpiexec, they are the shell's, from srun.
    for pair in _VARIABLES:
        if present.issuperset(pair):
            found = Rank(_number(pair[0]), _number(pair[1]), " and ".join(pair))
            if "RANK" in pair:
                _refuse_rank_exported_once(found, present)
            elif pair[0].startswith(_OUTSIDE_RAY):
                _refuse_rank_of_ray_node(found)
            return found
        if present.intersection(pair) and not any(
            present.issuperset(other) for other in _VARIABLES if set(other) & set(pair)
        ):
            given, missing = pair if pair[0] in present else pair[::-1]
            raise SpecError(
                f"{given} is set but {missing} is not; set both, or pass rank and world_size"
            )
    return None


def _refuse_rank_of_ray_node(found: Rank) -> None:
    """Every task and actor of a node inherits the variables that `ray start` had."""
    if found.world_size > 1 and whole_number("RAY_RAYLET_PID") == os.getppid():
        raise SpecError(
            f"{found.source} give rank {found.rank} of {found.world_size}, but they describe the "
            f"Ray node, and not this task or actor; {_REMEDY}"
        )


def _refuse_rank_exported_once(found: Rank, present: set[str]) -> None:
    """A script may export RANK before it starts its tasks, so that they all have the same."""
    if found.world_size == 1 or any(name in os.environ for name in _SIGNS_OF_INNER_LAUNCHER):
        return
    stated = f"{found.source} make this process rank {found.rank} of {found.world_size}"
    if pair := next((each for each in _VARIABLES[1:] if present.issuperset(each)), None):
        rank, size = map(_number, pair)
        # Each task may have started several ranks, but only the first task starts rank 0.
        is_nested = found.world_size > size and (found.rank or not rank)
        if size > 1 and (rank, size) != found[:2] and not is_nested:
            raise SpecError(
                f"{stated}, but {' and '.join(pair)} give rank {rank} of {size}. If every task has "
                f"the same RANK, samples are lost and repeated: set it in each task, or {_REMEDY}"
            )
    elif is_lone_script() and found.rank == 0 and "LOCAL_RANK" not in os.environ:
        raise SpecError(
            f"{stated}, in a Slurm script and not under srun. If no other rank runs, most samples "
            f"are lost: start it with srun, or {_REMEDY}"
        )


def _alone() -> Rank:
    for name, alone in _SIGNS_OF_RANKS.items():
        if (value := whole_number(name) or 0) > alone:
            raise SpecError(
                f"{name}={value} shows that there are several ranks, but nothing says which this "
                f"process is, so each would get all the samples; {_REMEDY}"
            )
    return Rank(0, 1, "the absence of a launcher")


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise SpecError(f"{name}={os.environ[name]!r} is not a whole number") from None
