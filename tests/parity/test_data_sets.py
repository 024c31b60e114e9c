"""A torch data set of any kind, whose batches the workers collate, beside torch's own loader."""

import collections
import multiprocessing
import os
import random
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from torch.utils import data

import feedline as fl
from feedline.spec.code import pickled, signature_of
from feedline.torch import DataLoader
from support import has_ended, wait_until

pytestmark = pytest.mark.slow
Pair = collections.namedtuple("Pair", "left right")


class Calling(data.Dataset):
    def __init__(self, sample, size=10):
        self.sample, self.targets = sample, list(range(size))

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.sample(index)


class Together(Calling):
    def __getitems__(self, indices):
        return [(self.sample(each), len(indices)) for each in indices]


def of_every_kind(n):
    large = torch.arange(3 * 80 * 70.0).view(3, 80, 70) + n
    tensors = {"large": large, "turned": large.mT, "short": large.bfloat16(), "flags": large > 99}
    others = {"array": large.numpy(), "none": torch.empty(0, 4), "pair": Pair(n / 3, f"n{n}")}
    return tensors | others | {"number": np.uint8(n), "row": large[0, n]}


def channels_last(samples):
    images = torch.stack([each["large"] for each in samples])
    return Pair(images.contiguous(memory_format=torch.channels_last), samples[0]["array"])


def described(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numel() and value.stride(), value.tolist()
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [*map(described, value)]
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value


def test_batches_are_torchs_and_stay_so_while_later_ones_come():
    rows, lock = Calling(of_every_kind, 22), threading.Lock()
    for dataset, options in [
        (rows, {}),
        (rows, {"collate_fn": channels_last, "sampler": [3, 3, 9, 1, 0]}),
        (data.Subset(Together(int), [7, 1, 2, 9]), {"collate_fn": lambda s: lock and sorted(s)}),
    ]:
        with DataLoader(dataset, 3, **options) as loader:
            ours = list(loader)
        assert described(ours) == described(list(data.DataLoader(dataset, 3, **options)))
    assert loader.dataset.dataset.targets == list(range(10))


def test_collate_fn_runs_in_a_worker_and_raises_its_own_error_in_the_trainer():
    def collate(samples):
        return samples.pop() // samples[0], os.getpid()

    with DataLoader(Calling(lambda n: 2 - n, 4), 2, collate_fn=collate) as loader:
        batches = iter(loader)
        assert next(batches)[1] != os.getpid()
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_each_sample_has_its_own_draws_however_late_the_code_begins_to_draw():
    def sample(n):
        draws = [torch.rand(()).item() if n > 2 else 0.0, random.random() if n > 6 else 0.0]
        return torch.tensor([*draws, np.random.rand() if n > 6 else 0.0])

    def epochs(size):
        with DataLoader(Calling(sample), size, seed=1) as loader:
            return torch.cat([*loader, *loader])

    assert torch.equal(drawn := epochs(2), epochs(10))
    assert len(drawn.unique()) == 1 + 2 * (7 + 3 + 3)


class Noisy(Calling):
    def __init__(self):
        super().__init__(None, 32)
        self.rng, self.lazy, self.worker = np.random.default_rng(0), None, None
        self.epoch, self.count = torch.zeros(1).share_memory_(), multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        self.lazy = self.lazy or random.Random(0)
        return self.rng.random(), self.lazy.random(), self.epoch + self.count.value, self.worker


def name_worker(number):
    data.get_worker_info().dataset.worker = number


def test_own_generators_shared_memory_and_worker_init_fn():
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": name_worker}
    with DataLoader(rows := Noisy(), 2, **options) as loader:
        first, rows.epoch[0], rows.count.value = list(loader), 1, 10
        own, lazy, epochs, workers = map(torch.cat, zip(*first, *loader, strict=True))
    assert len(torch.cat([own, lazy]).unique()) == 128
    assert epochs.flatten().tolist() == [0] * 32 + [11] * 32
    assert {*workers.tolist()} <= {0, 1}


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, given):
        self.calls += 1
        return self.calls, given


def test_with_no_batch_size_and_a_collate_fn_that_counts():
    rows = data.TensorDataset(torch.arange(12))
    batches = data.BatchSampler(range(12), 5, False)
    for options in lambda: {"collate_fn": Counting()}, lambda: {"sampler": batches}:
        torch.manual_seed(0)
        theirs = described(list(data.DataLoader(rows, None, **options()))), torch.rand(1)
        torch.manual_seed(0)
        with DataLoader(rows, None, **options()) as loader:
            assert (described(list(loader)), torch.rand(1)) == theirs


@pytest.mark.parametrize("kind", [Calling, Together])
def test_a_bad_sample_is_named_or_skipped_alone(kind):
    def sample(n):
        return os._exit(1) if n == 8 and kind is Calling else n // (n not in (3, 4, 5, 8))

    with (
        DataLoader(kind(sample), 3) as loader,
        pytest.raises(fl.SampleError, match=r"dataset\[3\]"),
    ):
        list(loader)
    with DataLoader(kind(sample), 3, on_error="skip", collate_fn=list) as loader:
        kept = [[each if kind is Calling else each[0] for each in batch] for batch in loader]
    assert kept == [[0, 1, 2], [], [6, 7], [9]]


def test_a_mapped_file_and_views_of_a_tensor_are_not_copied_whole(tmp_path):
    np.save(tmp_path / "a.npy", values := np.arange(1 << 18).reshape(-1, 4))
    mapped, tensor = np.load(tmp_path / "a.npy", "r")[5:, ::2], torch.from_numpy(values)
    rows = list(zip(mapped[:3], tensor[:3], strict=True))
    assert len(pickled("a test", [mapped, rows], None, "rows").pickle) < 2000
    with DataLoader(Calling(lambda n: (mapped[n].tolist(), tensor[n])), 10) as loader:
        ((pairs, wholes),) = loader
    assert np.array_equal(np.transpose(pairs), values[5:15, ::2])
    assert torch.equal(wholes, tensor[:10])
    before, tensor[-1, -1] = signature_of(tensor), 0
    assert signature_of(tensor) != before


TRAINER = """
import dataclasses, os, sys
import psutil, torch
import settings
from feedline.torch import DataLoader

@dataclasses.dataclass
class Made:
    rows: list
    def scaled(self): return [factor * each for each in self.rows]

def batches(crashes=None):
    rows = type("Rows", (), {
        "__len__": lambda _: 4,
        "__getitem__": lambda _, n: os._exit(7) if n == crashes else n + settings.SHIFT,
    })()
    return DataLoader(rows, 2, num_workers=2, collate_fn=Made)

settings.SHIFT, factor = 10, 1
with batches() as loader, batches(3) as crashing:
    made, factor = list(loader), 2
    print(*(each.scaled() for each in made), type(made[0]) is Made)
    os.environ["RESTARTS_THE_SERVER"], loader.dataset.changed = "1", True
    print(*(each.rows for each in loader))
    try:
        list(crashing)
    except Exception as error:
        print("[3]" in str(error), "exit status 7" in str(error))
    print(*(each.pid for each in psutil.Process().children(True)))
"""


def test_with_num_workers_the_processes_are_forks_that_end_with_the_trainer(tmp_path):
    (tmp_path / "settings.py").write_text("SHIFT = 0")
    (tmp_path / "train.py").write_text(TRAINER)
    output = subprocess.check_output([sys.executable, tmp_path / "train.py"], text=True)
    *lines, family = output.splitlines()
    assert lines == ["[20, 22] [24, 26] True", "[10, 11] [12, 13]", "True True"]
    left = [psutil.Process(pid) for pid in map(int, family.split()) if psutil.pid_exists(pid)]
    wait_until(lambda: all(map(has_ended, left)))
