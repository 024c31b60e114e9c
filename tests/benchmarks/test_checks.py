"""A benchmark fails if its peer does other work than Feedline."""

import importlib
import itertools
import os
from unittest import mock

import numpy as np
import pytest

from support import ROOT, picture


@pytest.fixture
def common(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    # Importing it sets variables for the peers, and quiets Feedline's logger.
    with mock.patch.dict(os.environ), mock.patch("logging.Logger.setLevel"):
        return importlib.import_module("common")


def crops(seed, change=lambda images: images, size=8):
    """Batches without end, of random crops of pictures in which red is the strongest."""
    rng = np.random.default_rng(seed)
    pictures = (np.array([picture(n) for n in range(9)]) * [1, 0.7, 0.4]).astype(np.uint8)
    while True:
        draws = rng.integers(0, 9, (size, 3))
        yield change(np.array([pictures[n, y : y + 16, x : x + 16] for n, y, x in draws]))


def test_other_draws_and_another_layout_are_the_same_work(common):
    planar = crops(1, lambda images: images.transpose(0, 3, 1, 2))
    common.check_same_work("a peer", common.work_of(crops(0)), common.work_of(planar))


@pytest.mark.parametrize(
    ("theirs", "difference"),
    [
        (crops(1, size=4), "batch sizes"),
        (crops(1, lambda images: images[:, :12]), "shape of image"),
        (crops(1, lambda images: images.astype(np.float32)), "dtype of image"),
        (crops(1, np.zeros_like), "mean of image"),
        (crops(1, lambda images: images[..., ::-1]), "channel 0 of image"),
        (crops(1, lambda images: images[:, np.arange(16) * 7 % 16]), "roughness of image"),
    ],
)
def test_other_work_is_refused(common, theirs, difference):
    with pytest.raises(common.DifferentWorkError, match=f"a peer differs in .*{difference}"):
        common.check_same_work("a peer", common.work_of(crops(0)), common.work_of(theirs))


def test_a_peer_may_lack_a_field_only_if_that_is_stated(common):
    ours = common.work_of(crops(0), lambda images: {"image": images, "label": range(8)})
    theirs = common.work_of(crops(1))
    common.check_same_work("a peer", ours, theirs, fields=["image"])
    with pytest.raises(common.DifferentWorkError, match="its fields"):
        common.check_same_work("a peer", ours, theirs)


def test_a_peer_that_ends_early_is_refused(common):
    with pytest.raises(common.DifferentWorkError, match="ended after 16"):
        common.work_of(itertools.islice(crops(0), 2))


def test_streams_that_should_be_equal_may_not_differ_even_in_order(common):
    ours = common.work_of(crops(0))
    common.check_same_work("a copy", ours, common.work_of(crops(0)), common.EXACT)
    with pytest.raises(common.DifferentWorkError, match="digest of image"):
        theirs = common.work_of(crops(0, lambda images: images[::-1]))
        common.check_same_work("a copy", ours, theirs, common.EXACT)


@pytest.mark.parametrize("theirs", [[1.0, 2.5], [1.0, np.nan], [1.0], [1, 2]])
def test_arrays_of_one_input_are_compared_value_by_value(common, theirs):
    common.check_close("a peer", [1.0, 2.0], [1.0, 2.1], 0.2)
    with pytest.raises(common.DifferentWorkError):
        common.check_close("a peer", [1.0, 2.0], theirs, 0.2)


def test_a_race_is_not_timed_if_the_work_differs(common):
    with pytest.raises(common.DifferentWorkError, match="mean of image"):
        common.race("a peer", crops(0), crops(1, np.zeros_like), 8, 1, 1)
    with pytest.raises(common.DifferentWorkError, match="count as 64"):
        common.race("a peer", crops(0), crops(1), 64, 1, 1)


PEERS = """
import numpy as np
from contenders import answer

def start(level):
    batch = np.full((8, 4, 4, 3), int(level), np.uint8)
    return start, (batch for _ in iter(int, 1))

answer(start)
"""


def test_a_contender_whose_work_differs_has_no_rate_and_fails_the_run(
    common, tmp_path, monkeypatch
):
    turns = importlib.import_module("turns")
    monkeypatch.setattr(turns, "FAILED", [])
    monkeypatch.setattr(turns, "wait_until_quiet", lambda: None)
    (tmp_path / "peers.py").write_text(PEERS)
    variables = {"PYTHONPATH": str(ROOT / "benchmarks"), "BENCH_TINY": "1"}
    setting = turns.Setting(str(tmp_path / "peers"), variables=variables)
    levels = {"ours": "9", "alike": "9", "black": "0", "broken": "x"}
    rates, _ = turns.take_turns(setting, {n: turns.Contender(x) for n, x in levels.items()}, 1)
    assert list(rates) == ["ours", "alike"]
    with pytest.raises(SystemExit, match=r"black \(it differs in the mean.*broken \(its process"):
        turns.exit_if_any_failed()
