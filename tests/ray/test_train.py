"""Loaders under Ray Train, and in Ray's other processes."""

import runpy
import sys
import types

import pytest
import ray

import feedline as fl
from feedline.loader import launcher
from support import ROOT, tinted_folder

pytestmark = pytest.mark.slow
SRUN = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_NTASKS": "3"}


def test_one_rank_resumes_the_examples_two_to_the_weights_of_an_unbroken_run(
    ray_cluster, load, tmp_path, monkeypatch
):
    import torch

    from feedline.torch import DataLoader

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["", data, f"--storage={tmp_path}", "--epochs=2", *flags])
        example = runpy.run_path(str(ROOT / "examples/ray_train.py"), run_name="__main__")
        result = example["result"]
        return example, result.metrics["steps"], torch.load(f"{result.checkpoint.path}/state.pt")

    data = str(tinted_folder(tmp_path / "data"))
    _, steps, saved = run("--stop-after=10")
    assert (steps, saved["loader"]["epoch"], saved["loader"]["step"]) == (10, 1, 3)
    example, steps, resumed = run("--ranks=1")
    assert steps == 4

    model, loader = example["network"](3), load(example["pipeline"], 16, kind=DataLoader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
    torch.testing.assert_close(resumed["model"], model.state_dict(), atol=1e-5, rtol=0)


def test_ranks_come_from_ray_train_with_no_process_group(ray_cluster, server, folder, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    pipeline, address = fl.Pipeline(fl.sources.ImageFolder(folder(26))), server.address

    def train():
        with fl.Loader(pipeline, 13, shuffle=False, address=address) as loader:
            ids = [each for batch in loader for each in batch.ids.tolist()]
        seen = loader.rank, loader.world_size, launcher.host_share().source, ids
        (tmp_path / f"rank{ray.train.get_context().get_world_rank()}").write_text(repr(seen))

    # As on nodes that srun has started.
    settings = RunConfig(storage_path=str(tmp_path), worker_runtime_env={"env_vars": SRUN})
    scaling = ScalingConfig(num_workers=2)
    DataParallelTrainer(train, scaling_config=scaling, run_config=settings).fit()
    for rank in range(2):
        expected = rank, 2, "Ray Train", list(range(rank, 26, 2))
        assert (tmp_path / f"rank{rank}").read_text() == repr(expected)
    assert launcher.resolve_rank(None, None)[:2] == (0, 1), "the driver is no rank"


def test_a_task_does_not_take_its_nodes_rank(ray_cluster):
    task = ray.remote(launcher.resolve_rank).options(runtime_env={"env_vars": SRUN})
    with pytest.raises(fl.SpecError, match="they describe the Ray node"):
        ray.get(task.remote(None, None))
    assert ray.get(task.remote(None, 1))[:2] == (0, 1)


def test_a_process_group_of_another_size_is_refused(monkeypatch):
    context = types.SimpleNamespace(get_world_rank=lambda: 3, get_world_size=lambda: 4)
    monkeypatch.setattr(launcher, "_ray_train_context", lambda: context)
    monkeypatch.setattr(launcher, "_from_torch", lambda: launcher.Rank(1, 2, "torch.distributed"))
    with pytest.raises(fl.SpecError, match=r"rank 3 of 4, but torch\.distributed rank 1 of 2"):
        launcher.resolve_rank(None, None)
    assert launcher.resolve_rank(3, 4)[:2] == (3, 4)
