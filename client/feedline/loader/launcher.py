"""Finds this process's rank from whatever started it."""

from __future__ import annotations

import os
import sys

from feedline.errors import SpecError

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


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Completes the arguments. A guess here would repeat or lose samples, so there is none."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        found = _from_torch() or _from_environment()
        if found is None and (rank, world_size) != (None, None):
            raise SpecError("pass both rank and world_size, or neither")
        found_rank, found_size = found or (0, 1)
        rank = found_rank if rank is None else rank
        world_size = found_size if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise SpecError(f"rank {rank} is not one of the {world_size} ranks, which count from 0")
    return rank, world_size


def local_ranks() -> tuple[int, int]:
    """This process's place among the ranks on its host, and their number."""
    for names in (
        ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
    ):
        rank, count = (os.environ.get(name, "") for name in names)
        if rank.isdecimal():
            return int(rank), max(1, int(count)) if count.isdecimal() else 1
    return 0, 1


def _from_torch() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _from_environment() -> tuple[int, int] | None:
    present = {name for pair in _VARIABLES for name in pair if os.environ.get(name)}
    if "SLURM_STEP_ID" not in os.environ and os.environ.get("SLURM_JOB_ID"):
        # A batch script that did not use srun is one process, whatever it reserved.
        present = {name for name in present if not name.startswith("SLURM_")}
    for pair in _VARIABLES:
        if present.issuperset(pair):
            return _number(pair[0]), _number(pair[1])
        if present.intersection(pair) and not any(
            present.issuperset(other) for other in _VARIABLES if set(other) & set(pair)
        ):
            given, missing = pair if pair[0] in present else pair[::-1]
            raise SpecError(
                f"{given} is set but {missing} is not; set both, or pass rank and world_size"
            )
    return None


def _number(name: str) -> int:
    try:
        return int(os.environ[name])
    except ValueError:
        raise SpecError(f"{name}={os.environ[name]!r} is not a whole number") from None
