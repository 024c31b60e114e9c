"""The arithmetic of mixtures and splits."""

import collections
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_server.ordering.mixture import Mixture
from feedline_server.ordering.splits import ids_of_part

WEIGHTS = st.sampled_from([0, 1, 1, 2, 0.1, 0.7, 1e-3, 37])


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 400), WEIGHTS), min_size=1, max_size=7),
    st.integers(1, 900),
    st.sampled_from([0, 4090, (1 << 62) - 20]),
)
def test_each_source_has_its_share_and_is_used_up_before_it_comes_again(parts, size, first):
    sizes, weights = zip(*[*parts, (5, 1)], strict=True)
    mixture, seen = Mixture(sizes, weights, size), collections.defaultdict(list)
    for epoch in range(first, first + 12):
        drawn = mixture.draw(np.arange(size), epoch)
        for number, weight in enumerate(weights):
            share = size * Fraction(weight) / sum(map(Fraction, weights))
            assert abs((drawn.sources == number).sum() - share) < 1
        for source, count, sample in np.transpose(drawn).tolist():
            seen[source, count].append(sample)
    for (source, count), samples in seen.items():
        is_whole = (source, count + 1) in seen and (not first or (source, count - 1) in seen)
        assert len(set(samples)) == len(samples) >= sizes[source] * is_whole
        assert 0 <= min(samples) <= max(samples) < sizes[source]


def test_a_share_of_less_than_a_sample_comes_in_some_epochs():
    mixture = Mixture([9, 9], [39, 1], 10)
    assert sum(mixture.draw(np.arange(10), epoch).sources.sum() for epoch in range(100)) == 25


def test_a_short_epoch_covers_a_sorted_source_evenly_and_in_order():
    ids = Mixture([100_000], [1], 5000).draw(np.arange(5000), 3).ids
    assert np.ptp(np.bincount(ids // 10_000)) < 50
    assert np.abs(np.diff(ids)).max() < 2000


def test_any_run_of_ids_of_a_huge_mixture_has_the_shares():
    mixture = Mixture([10**13, 7, 10**14], [1, 1, 2], 1 << 48)
    drawn = mixture.draw((1 << 48) - 1 - np.arange(4000), 10**15)
    np.testing.assert_allclose(np.bincount(drawn.sources), [1000, 1000, 2000], atol=2)
    assert len(set(drawn.ids[drawn.sources == 2])) == 2000


@settings(max_examples=100)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=30),
    st.sampled_from([[0.9, 0.1], [0.7, 0.2, 0.1], [1 / 3] * 3, [1], [0.05, 0.45, 0.25, 0.25]]),
)
def test_a_split_covers_the_source_and_keeps_each_groups_share(counts, fractions):
    groups = np.repeat(np.arange(len(counts)), counts)
    parts = [ids_of_part(np.array(counts), None, fractions, n, 7) for n in range(len(fractions))]
    assert sorted(np.concatenate(parts)) == list(range(len(groups)))
    for ids, fraction in zip(parts, fractions, strict=True):
        own = np.bincount(groups[ids], minlength=len(counts))
        assert np.abs(own - fraction * np.array(counts)).max() < 1 - 1e-9
        assert len(ids) == pytest.approx(fraction * len(groups), abs=1.5)


def test_the_draws_that_checkpoints_depend_on():
    drawn = Mixture([100, 7], [2, 1], 90).draw(np.arange(6), 5)
    assert np.transpose(drawn).tolist() == [
        [0, 3, 18],
        [0, 3, 50],
        [1, 21, 4],
        [0, 3, 84],
        [0, 3, 48],
        [1, 21, 5],
    ]
    assert ids_of_part(np.array([20, 10]), None, [0.8, 0.2], 1, 0).tolist() == [
        7,
        8,
        14,
        16,
        24,
        28,
    ]
