"""What Slurm's variables mean. It sets them in scripts and shells too, which are not ranks."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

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
