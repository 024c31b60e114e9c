"""A Loader's arguments: checked when it is made, and completed with its rank at first use."""

from __future__ import annotations

import numbers
import operator
import re
from dataclasses import dataclass
from typing import Any

from feedline import validation
from feedline.errors import SpecError
from feedline.loader.launcher import Rank, resolve_rank
from feedline.loader.outputs import Padded
from feedline.loader.sampling import Cut, Sampling
from feedline.ops._base import flattened
from feedline.pipeline import Pipeline
from feedline.spec.parts import is_stream
from feedline.v1 import pipeline_pb2
from feedline.v1.coordinator_pb2 import JobSpec
from feedline.wire import limits
from feedline.wire.arguments import check_choice, check_name, check_range
from feedline.wire.auth import Credentials
from feedline.wire.buckets import has_buckets


@dataclass
class Options:
    pipeline: Pipeline
    batch_size: int | None
    global_batch_size: int | None
    batch_budget: float | None
    shuffle: bool
    shuffle_block: int | str | None
    seed: int
    rank: int | None
    world_size: int | None
    replicas: int
    address: str | None
    job: str | None
    last_batch: str
    sharding: str
    num_shards: int | None
    max_batch_size: int | None
    bucket_by: str | None
    padded: Padded
    on_error: str
    max_skipped: int | None
    transport: str
    device: str
    timeout: float
    credentials: Credentials
    allow_changes: bool = False
    padding_free: bool = False
    token_weight: bool = False
    sampling: Sampling | None = None
    # Whether the ranks run the same sampler, and each takes its share of what that gives.
    shares_sampler: bool = False
    # Whether an epoch leaves out the last samples, which not every rank would have one of.
    evens_ranks: bool = False
    # Whether the workers collate the batches of a torch data set.
    is_collated: bool = False
    # As a checkpoint has them, or else None and none.
    layout: pipeline_pb2.Layout.ValueType | None = None
    pins: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.pipeline, Pipeline):
            raise SpecError(f"{self.pipeline!r} is not a Pipeline; wrap it in feedline.Pipeline()")
        sizes = [self.batch_size, self.global_batch_size, self.batch_budget]
        if self.sampling is not None:
            self._check_for_sampler(self.sampling)
        if sizes.count(None) != 2 and not (self.sampling and self.sampling.gives_batches):
            raise SpecError(
                "give either batch_size (for each rank) or global_batch_size, or a batch_budget"
            )
        if self.batch_budget is not None:
            if not isinstance(self.batch_budget, numbers.Real):
                raise SpecError(f"batch_budget must be a number, not {self.batch_budget!r}")
            self.batch_budget = float(self.batch_budget)
            check_range("batch_budget", self.batch_budget, limits.LEAST_BUDGET, limits.BUDGET)
            self.bucket_by = "tokens" if self.bucket_by is None else self.bucket_by
            for name in ("max_batch_size", "shuffle_block"):
                if getattr(self, name) is not None:
                    raise SpecError(
                        f"batch_budget decides each batch's samples, so it takes no {name}"
                    )
        for name, low, high in (
            ("batch_size", 1, limits.BATCH_SIZE),
            ("global_batch_size", 1, limits.BATCH_SIZE * limits.WORLD_SIZE),
            ("max_batch_size", 1, limits.BATCH_SIZE),
            ("max_skipped", 0, 1 << 62),
            ("num_shards", 1, limits.SHARDS),
            ("rank", 0, limits.WORLD_SIZE - 1),
            ("world_size", 1, limits.WORLD_SIZE),
        ):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), low, high))
        if isinstance(self.shuffle_block, str):
            check_choice("shuffle_block", self.shuffle_block, "auto")
        elif self.shuffle_block is not None:
            self.shuffle_block = whole_number("shuffle_block", self.shuffle_block, 1, 1 << 40)
        self.replicas = whole_number("replicas", self.replicas, 1, limits.WORLD_SIZE)
        self.seed = whole_number("seed", self.seed, 0, (1 << 64) - 1)
        check_choice("last_batch", self.last_batch, "partial", "pad", "drop")
        check_choice("sharding", self.sharding, "interleaved", "blocked", "contiguous")
        check_choice("on_error", self.on_error, "raise", "skip")
        check_choice("transport", self.transport, "auto", "shm", "grpc")
        self.device = str(self.device)  # A torch.device too.
        if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", self.device):
            raise SpecError(f'device must be "cpu", "cuda" or "cuda:N", not {self.device!r}')
        if not (isinstance(self.timeout, numbers.Real) and self.timeout > 0):
            raise SpecError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        self.timeout = min(float(self.timeout), 1e8)  # Locks refuse longer waits.
        for name in ("job", "bucket_by"):
            if getattr(self, name) is not None:
                check_name(name, getattr(self, name))
        if self.world_size is not None:
            self.job_spec(self.world_size)

    def _check_for_sampler(self, sampling: Sampling) -> None:
        names = ["batch_budget", "bucket_by", "shuffle_block", "num_shards", "max_batch_size"]
        names += ["batch_size", "global_batch_size"] * sampling.gives_batches
        given = [name for name in names if getattr(self, name) is not None]
        if given := given + ['sharding="contiguous"'] * (self.sharding == "contiguous"):
            raise SpecError(f"{sampling.name} chooses the samples, so leave out {given[0]}")
        if self.is_stream:
            raise SpecError("a Stream has no ids for a sampler to choose; give its parts weights")
        ops = flattened([op._message for op in self.pipeline.ops])
        if any(op.HasField("mosaic") and not op.mosaic.ignore_sampler for op in ops):
            raise SpecError(
                f"a Mosaic takes its other images from all the source, also those that "
                f"{sampling.name} leaves out. Choose the samples with source.select() or "
                "balance(), or pass ignore_sampler=True to Mosaic if none is held out"
            )
        self.shuffle = False

    def cut(self) -> Cut:
        """How its sampler's ids become this rank's batches."""
        assert self.sampling is not None
        resolved = self.resolved_rank()
        rank, ranks = resolved.rank // self.replicas, resolved.world_size // self.replicas
        is_shared = self.shares_sampler and ranks > 1
        if ranks > 1 and (self.token_weight or (self.global_batch_size and not is_shared)):
            name = "token_weight" if self.token_weight else "global_batch_size"
            raise SpecError(f"a rank knows only its own sampler's batches, so leave out {name}")
        sharers = ranks if is_shared else 1
        items = self.global_batch_size or (self.batch_size or 1) * sharers
        check_range("a sampler's batch size", -(-items // sharers), 1, limits.LISTED_IDS)
        return Cut(items, rank, ranks, is_shared, self.last_batch, self.sharding == "blocked")

    @property
    def is_stream(self) -> bool:
        return is_stream(self.pipeline.source._message)

    @property
    def asks_for_buckets(self) -> bool:
        return bool(self.bucket_by) and has_buckets(op._message for op in self.pipeline.ops)

    @property
    def has_groups(self) -> bool:
        """Whether an epoch's steps depend on its samples' sizes, and not only on their number."""
        return bool(self.batch_budget) or self.asks_for_buckets

    def evened(self, samples: int, ranks: int) -> int:
        return samples - samples % ranks * (self.evens_ranks and samples > ranks)

    def check_has_end(self) -> None:
        """A TypeError is how Python, and so each framework, is told that there is no length."""
        if self.is_stream:
            raise TypeError("a Stream has no end, and so no length; train for a number of steps")

    def resolved_rank(self) -> Rank:
        """As things stand: the process may be given a rank later."""
        return resolve_rank(self.rank, self.world_size)

    @property
    def chosen_layout(self) -> pipeline_pb2.Layout.ValueType:
        if self.layout is not None:
            return self.layout
        if self.batch_budget or self.sampling:  # They take samples from all over the data set.
            return pipeline_pb2.LAYOUT_WHOLE
        is_by_blocks = self.shuffle_block == "auto"
        return pipeline_pb2.LAYOUT_BLOCKS if is_by_blocks else pipeline_pb2.LAYOUT_BY_SIZE

    def job_spec(self, ranks: int) -> JobSpec:
        """All but what only a worker can tell: the data's size and fingerprint."""
        world_size, odd = divmod(ranks, self.replicas)
        if odd:
            raise SpecError(
                f"replicas={self.replicas} does not divide the {ranks} ranks into equal groups; it "
                "is how many consecutive ranks hold one copy of the model"
            )
        # Under a budget, a rank takes one group of samples at each step.
        global_batch_size = self.global_batch_size or (self.batch_size or 1) * world_size
        job = JobSpec(
            pipeline=self.pipeline.to_proto(),
            world_size=world_size,
            global_batch_size=global_batch_size,
            seed=self.seed,
            shuffle=bool(self.shuffle),
            shuffle_block=self.shuffle_block if isinstance(self.shuffle_block, int) else 0,
            by_blocks=self.shuffle_block == "auto",
            last_batch=self.last_batch,
            sharding=self.sharding,
            num_shards=self.num_shards or world_size,
            max_batch_size=self.max_batch_size or -(-global_batch_size // world_size),
            on_error=self.on_error,
            bucket_by=self.bucket_by or "",
            batch_budget=self.batch_budget or 0,
            replicas=self.replicas if self.replicas > 1 else 0,
        )
        validation.check_job(job)
        return job


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise SpecError(f"{name} must be a whole number, not {value!r}") from None
    check_range(name, number, low, high)
    return number
