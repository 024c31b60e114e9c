import itertools

import pytest

import feedline as fl
from support import forever, summary

# Large enough that a fault finds the workers in the middle of a batch.
OPS = [fl.ops.RandomResizedCrop(400), fl.ops.RandomFlip()]


@pytest.fixture
def checked(load):
    """Makes a Loader, and a function that takes its next steps and compares them with a run that
    nothing disturbs."""

    def make(address, **options):
        loader = load(26, 4, OPS, address=address, **options)
        same = {key: options[key] for key in ("rank", "world_size") if key in options}
        ours, theirs = forever(loader), forever(load(26, 4, OPS, **same))

        def go_on(steps=60):
            batches = list(itertools.islice(ours, steps))
            assert list(map(summary, batches)) == list(
                map(summary, itertools.islice(theirs, steps))
            )
            return batches

        return loader, go_on

    return make
