"""Which ranks share the data, and which get the same batches, as a framework states it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from feedline.loader.options import Options


class Placement(NamedTuple):
    """The fields are the Loader's arguments. By default a process has all the samples."""

    rank: int = 0
    world_size: int = 1
    replicas: int = 1

    @classmethod
    def of(cls, rank: int, world_size: int, sampler: Mapping[str, int] | None) -> Placement:
        """`sampler` has the arguments that the framework would give a DistributedSampler."""
        if sampler is None:
            return cls()
        replicas, odd = divmod(world_size, sampler["num_replicas"])
        if not odd and rank // replicas == sampler["rank"]:
            return cls(rank, world_size, replicas)
        return cls(sampler["rank"], sampler["num_replicas"])

    def applied(self, options: Options) -> Options:
        """The user's own arguments stand."""
        if (options.rank, options.world_size, options.replicas) != (None, None, 1):
            return options
        return replace(options, rank=self.rank, world_size=self.world_size, replicas=self.replicas)
