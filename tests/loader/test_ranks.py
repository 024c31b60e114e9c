"""Where a rank and its share of the host come from, and ranks that begin at different places."""

import contextlib
import os
import re

import pytest

import feedline as fl
from feedline.loader.launcher import host_share, resolve_rank
from support import forever, run_python, summary, without_progress

JOB = "SLURM_JOB_ID=7 SLURM_NTASKS=8"
STEP = f"{JOB} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4"
PTY = f"{STEP} SLURM_PTY_PORT=3000"


@pytest.fixture
def launch(monkeypatch):
    def with_variables(variables):
        for each in variables.split():
            monkeypatch.setenv(*each.split("="))

    return with_variables


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=1 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=2", (1, 4)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
        ("PMI_RANK=2 PMI_SIZE=3", (2, 3)),
        (f"{STEP} SLURM_PROCID=0 HOROVOD_RANK=5 HOROVOD_SIZE=8", (5, 8)),
        ("MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_SIZE=3", (2, 3)),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=2", (1, 2)),
        # A step may have fewer tasks than its job.
        (f"{STEP} SLURM_PROCID=3", (3, 4)),
        # A batch script before and since Slurm 26.05, and salloc's shell.
        (f"{JOB} SLURM_PROCID=0", (0, 1)),
        (f"{JOB} SLURM_PROCID=0 SLURM_STEP_ID=-5", (0, 1)),
        (f"{JOB} SLURM_PROCID=0 SLURM_STEPID=4294967291", (0, 1)),
        (f"{JOB} SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_PTY_PORT=3000", (0, 1)),
        (f"{JOB} SLURM_PROCID=0 SLURM_STEP_ID=-5 RANK=1 WORLD_SIZE=2", (1, 2)),
        # srun --pty with a shell, and with the trainer itself as the task.
        (f"{PTY} SLURM_PROCID=0", (0, 1)),
        (f"{PTY} SLURM_PROCID=0 PMI_RANK=0 PMI_SIZE=4", (0, 1)),
        (f"{PTY} SLURM_PROCID=0 SLURM_TASK_PID=own", (0, 4)),
        (f"{PTY} SLURM_PROCID=2", (2, 4)),
        ("DMLC_TASK_ID=1 DMLC_NUM_WORKER=2", (1, 2)),
        ("WORLD_SIZE=2", "WORLD_SIZE is set but RANK is not"),
        ("DMLC_NUM_WORKER=2", "DMLC_NUM_WORKER is set but"),
        ("RANK=x WORLD_SIZE=2", "not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "not one of the 2 ranks"),
    ],
)
def test_the_rank_comes_from_the_launcher(launch, variables, expected):
    launch(variables.replace("=own", f"={os.getpid()}"))
    if isinstance(expected, str):
        with pytest.raises(fl.SpecError, match=expected):
            resolve_rank(None, None)
    else:
        assert resolve_rank(None, None)[:2] == expected


@pytest.mark.parametrize(
    ("variables", "refusal"),
    [
        (f"{STEP} SLURM_PROCID=3 RANK=0 WORLD_SIZE=4", "SLURM_PROCID .* give rank 3 of 4"),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 RANK=0 WORLD_SIZE=2", "give rank 3 of 8"),
        (f"{JOB} SLURM_PROCID=0 SLURM_STEP_ID=-5 RANK=0 WORLD_SIZE=8", "not under srun"),
        (f"{STEP} SLURM_PROCID=3 RANK=0 WORLD_SIZE=4 LOCAL_RANK=0", "give rank 3 of 4"),
        (f"{STEP} SLURM_PROCID=3 RANK=0 WORLD_SIZE=8 LOCAL_RANK=0", "give rank 3 of 4"),
        ("LOCAL_RANK=0 LOCAL_WORLD_SIZE=4", "LOCAL_WORLD_SIZE=4"),
        ("PMIX_RANK=2", "PMIX_RANK=2"),
        # Set in each task, and torchrun under srun or in a batch script.
        (f"{STEP} SLURM_PROCID=3 RANK=3 WORLD_SIZE=4", None),
        (f"{STEP} SLURM_PROCID=3 RANK=7 WORLD_SIZE=8 LOCAL_RANK=1", None),
        (f"{JOB} SLURM_PROCID=0 SLURM_STEP_ID=-5 RANK=0 WORLD_SIZE=8 LOCAL_RANK=0", None),
        (f"{STEP} SLURM_PROCID=3 RANK=0 WORLD_SIZE=4 TORCHELASTIC_RUN_ID=a", None),
        (f"{STEP} SLURM_PROCID=3 RANK=0 WORLD_SIZE=1", None),
        ("LOCAL_RANK=1", None),
    ],
)
def test_variables_that_disagree_are_refused_until_arguments_settle_it(launch, variables, refusal):
    launch(variables)
    with pytest.raises(fl.SpecError, match=refusal) if refusal else contextlib.nullcontext():
        resolve_rank(None, None)
    assert resolve_rank(0, 2)[:2] == (0, 2)


def test_in_sruns_shell_a_loader_gets_all_the_data(launch, load):
    launch(f"{PTY} SLURM_PROCID=0")
    assert sorted(n for batch in load(9, 3) for n in batch.ids) == list(range(9))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, None)),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (1, 4, None)),
        ("LOCAL_RANK=1 LOCAL_SIZE=4", (1, 4, None)),
        # Lightning's own launcher, on one host and on the second of two.
        ("LOCAL_RANK=1 WORLD_SIZE=4 NODE_RANK=0 MASTER_ADDR=127.0.0.1", (1, 4, None)),
        ("LOCAL_RANK=1 RANK=5 WORLD_SIZE=8 NODE_RANK=1 MASTER_ADDR=head", (1, 4, None)),
        (f"{STEP} SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4 SLURM_CPUS_PER_TASK=6", (1, 4, 6)),
        (
            f"{STEP} SLURM_LOCALID=1 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),3 "
            "SLURM_CPU_BIND_LIST=0x000F,0x00F0,0x0F00",
            (1, 3, 4),
        ),
        (f"{JOB} SLURM_STEP_ID=-5 SLURM_LOCALID=0 SLURM_TASKS_PER_NODE=8", (0, 1, None)),
    ],
)
def test_each_rank_has_its_share_of_the_host(launch, variables, expected):
    launch(variables)
    assert host_share()[:3] == expected


def test_a_loader_refuses_once_its_process_has_another_rank(launch, load):
    launch("RANK=0 WORLD_SIZE=2")
    loader = load(26, 2)
    next(iter(loader))
    launch("RANK=3 WORLD_SIZE=8")
    with pytest.raises(fl.SpecError, match=r"rank 0 of 2.* rank 3 of 8"):
        iter(loader)


def in_step(loaders, steps=4):
    iterators = list(map(iter, loaders))
    return [summary(next(each)) for _ in range(steps) for each in iterators]


@pytest.mark.parametrize("differs", ["step", "epoch", "seed"])
def test_ranks_that_begin_at_different_places_get_a_job_error(ranks, load, tmp_path, differs):
    saved = load(100, 4, seed=int(differs == "seed"))
    saved.set_epoch(int(differs == "epoch"), 3 * (differs == "step"))
    loaders = ranks(2, 100, 2, job=tmp_path.name)
    loaders[0].load_state_dict(saved.state_dict())
    with pytest.raises(fl.JobError, match=r"rank 0 .* rank 1 .*load_state_dict"):
        in_step(loaders, 2)


@pytest.mark.parametrize("peeked", [(1, 1), (2, 2), (5, 5), (3, 0), (0, 3)])
def test_a_peek_does_not_hide_a_checkpoint_on_one_rank(ranks, load, tmp_path, peeked):
    (saved := load(100, 4)).set_epoch(2, 3)
    loaders = ranks(2, 100, 2, job=tmp_path.name)
    for loader, steps in zip(loaders, peeked, strict=True):
        in_step([loader], steps)
    loaders[0].load_state_dict(saved.state_dict())
    with pytest.raises(fl.JobError, match="load_state_dict"):
        in_step(loaders, 8)


@pytest.mark.parametrize("steps", [1, 2, 3, 9])
def test_ranks_that_leave_each_epoch_early_may_be_apart_in_time(ranks, tmp_path, steps):
    loaders, epochs = ranks(2, 100, 2, job=tmp_path.name), []
    for rank, epoch in [(0, 0), (1, 0), (0, 1), (0, 2), (1, 1), (1, 2), (1, 3), (0, 3)]:
        loaders[rank].set_epoch(epoch)
        epochs.append(in_step([loaders[rank]], steps)[-1][0])
    assert sorted(epochs) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("peeked", [1, 2, 3, 9])
def test_a_peek_before_the_checkpoint_is_loaded_is_no_conflict(ranks, load, tmp_path, peeked):
    (saved := load(100, 4)).set_epoch(2, 3)
    loaders, unnamed = ranks(2, 100, 2, job=tmp_path.name), ranks(2, 100, 2)
    in_step(loaders[:1], peeked)
    for loader in loaders + unnamed:
        loader.load_state_dict(saved.state_dict())
    assert in_step(loaders[::-1]) == in_step(unnamed[::-1])


def test_a_rank_that_replaces_another_begins_where_that_was(ranks, load, tmp_path):
    first, second = ranks(2, 100, 2, job=tmp_path.name)
    in_step([first, second], 5)
    state = second.state_dict()
    second.close()
    new, unnamed = (load(100, 2, rank=1, world_size=2, job=job) for job in (tmp_path.name, None))
    for loader in (new, unnamed):
        loader.load_state_dict(state)
    assert in_step([new]) == in_step([unnamed])
    assert next(forever(first))


def test_the_private_server_is_introduced_once_lasts_and_needs_no_memfd_from_python(folder):
    code = """
import fcntl, logging, os, sys
del os.memfd_create, fcntl.F_ADD_SEALS
import psutil, feedline as fl
logging.basicConfig(level="INFO", format="%(message)s")
for _ in range(3):
    with fl.Loader(fl.Pipeline(fl.sources.ImageFolder(sys.argv[1])), 3) as loader:
        list(loader)
    print(loader.stats()["workers"]["private"]["transport"], psutil.Process().children()[0].pid)
"""
    variables = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "64"}
    done = run_python(code, folder(9), env=os.environ | variables)
    (line,) = set(done.stdout.splitlines())
    assert line.startswith("shm ")
    threads = r"has \d+ threads?, from LOCAL_WORLD_SIZE"
    said = without_progress(done.stderr)
    assert re.fullmatch(f".*rank 1 of 2, from RANK and WORLD_SIZE; .*{threads}.\n", said)
