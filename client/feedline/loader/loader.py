"""The iterator in the trainer."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

from feedline.batch import Batch, Origin
from feedline.errors import FeedlineError, SpecError, StateError
from feedline.loader.cursor import SAMPLER_VERSION, Cursor, Opening
from feedline.loader.device import CupyUploader, Pending, Uploader
from feedline.loader.history import History
from feedline.loader.options import Options, whole_number
from feedline.loader.outgoing import Outgoing, Sent
from feedline.loader.outputs import Padded
from feedline.loader.peers import Peers
from feedline.loader.progress import Progress
from feedline.loader.sampling import Listing, sampling_of
from feedline.loader.scheduler import Delivery
from feedline.loader.session import Session
from feedline.loader.stats import Stats
from feedline.loader.steering import labels_of
from feedline.pipeline import Pipeline
from feedline.spec.parts import sources_in
from feedline.v1.worker_pb2 import Field
from feedline.wire import limits
from feedline.wire.auth import Credentials, Tls

_Output = TypeVar("_Output")
_Self = TypeVar("_Self", bound="BaseLoader[Any]")


class BaseLoader(Generic[_Output]):
    """All of a Loader but the form of its output. `Loader` describes the arguments."""

    def __init__(
        self,
        pipeline: Pipeline,
        batch_size: int | None = None,
        *,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        shuffle_block: int | str | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        address: str | None = None,
        job: str | None = None,
        last_batch: str = "partial",
        sharding: str = "interleaved",
        num_shards: int | None = None,
        max_batch_size: int | None = None,
        bucket_by: str | None = None,
        padded: Padded = False,
        on_error: str = "raise",
        max_skipped: int | None = None,
        transport: str = "auto",
        device: str = "cpu",
        timeout: float = 120.0,
        token: str | None = None,
        tls: Tls | None = None,
        replicas: int = 1,
        batch_budget: float | None = None,
        allow_changes: bool = False,
        padding_free: bool = False,
        token_weight: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
    ) -> None:
        # `_options` become those that it connects with.
        self._given = self._options = Options(
            pipeline=pipeline,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            batch_budget=batch_budget,
            shuffle=shuffle,
            shuffle_block=shuffle_block,
            seed=seed,
            rank=rank,
            world_size=world_size,
            replicas=replicas,
            address=address or os.environ.get("FEEDLINE_ADDRESS") or None,
            job=job,
            last_batch=last_batch,
            sharding=sharding,
            num_shards=num_shards,
            max_batch_size=max_batch_size,
            bucket_by=bucket_by,
            padded=padded,
            on_error=on_error,
            max_skipped=max_skipped,
            transport=transport,
            device=device,
            timeout=timeout,
            allow_changes=allow_changes,
            padding_free=bool(padding_free),
            token_weight=bool(token_weight),
            sampling=sampling_of(sampler, batch_sampler),
            credentials=Credentials(
                token or os.environ.get("FEEDLINE_TOKEN"), tls or Tls.from_environment()
            ),
        )
        self._stats = Stats()
        self._session: Session | None = None
        self._closed = False
        self._peers: Peers | None = None
        self._ahead: tuple[Delivery, Sent, Callable[[], _Output]] | None = None
        self._outgoing = Outgoing()
        self._uploader: Uploader | None = None
        self._listing = Listing.of(self._given.sampling)

    @property
    def classes(self) -> list[str]:
        """The name of each label, where the source has names."""
        return list(self._connected().description.classes)

    @property
    def vocabulary(self) -> list[str]:
        """The word of each token, from a text source or a tokenizer."""
        return list(self._connected().description.vocabulary) or self.classes

    @property
    def rank(self) -> int:
        """This process's rank, from 0."""
        return self._connected().rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._connected().world_size

    @property
    def job(self) -> str:
        """The name that operators see."""
        return self._connected().job

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._progress.cursor.epoch

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same on every rank.

        Under a budget, a mixture's epochs differ, and this is for the epoch of the next batch.
        For a `Stream`, or a sampler that has no length, it is a `TypeError`.
        """
        self._given.check_has_end()
        if (options := self._present_options()).sampling:
            return options.cut().count(options.sampling)
        return self._progress.cursor.later.steps.stop

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[_Output]:
        """One epoch, or the rest of one that was resumed. Leaving a loop early ends its epoch.

        A loop over a `Stream` has no end, and the next one goes on from where it was left.
        """
        if self._given.is_stream:
            return self.stream()
        self._connected().check_rank()
        iterator = self._progress.iterate()
        return iter(()) if iterator is None else _Pass(self, iterator)

    def stream(self) -> Iterator[_Output]:
        """Gives batches without end, over epoch after epoch.

        It goes on from the last batch that was consumed, as does each later call. Use it to train
        for a number of steps, or beside a shorter loader.
        """
        self._connected().check_rank()
        return _Stream(self)

    def set_epoch(self, epoch: int, step: int = 0) -> None:
        """Makes the next loop begin at this place. Epochs also advance without it.

        Naming the epoch that `load_state_dict` has resumed keeps the resumed position. A `Stream`
        has no epochs, so naming one does nothing. A sampler that has a `set_epoch` is told too.

        Args:
            epoch: The epoch, from 0.
            step: The step in it, as `batch.step` counts them.
        """
        epoch = whole_number("epoch", epoch, 0, limits.EPOCHS)
        self._progress.set_epoch(epoch, whole_number("step", step, 0, 1 << 62))
        self._tell_sampler(epoch)

    def skip(self, steps: int) -> None:
        """Passes over steps without making them. Call it on every rank.

        A running loop goes on after them, unless its epoch ends among them.

        Examples:
            >>> loader = fl.Loader(fl.Pipeline(fl.sources.ImageFolder("data/shapes")), 16)
            >>> loader.skip(3)
            >>> next(iter(loader)).step
            3

        Args:
            steps: How many. They may reach over any number of epochs.
        """
        self._check_open()
        steps, session = whole_number("steps", steps, 0, limits.SAMPLES), self._connected()
        if self._listing is None:
            session.progress.skip(steps)
        else:
            given = self._options.cut(), session.description.size
            session.progress.skip(steps, partial(self._listing.skipped, *given))
            session.discard_prefetched()

    def origins(self, batch: _Output | None = None) -> list[list[Origin]]:
        """For each row of a batch, where it is stored. A packed row has one for each segment.

        Examples:
            >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"))
            >>> loader = fl.Loader(pipeline, 2, shuffle=False)
            >>> (first,), _ = loader.origins(next(iter(loader)))
            >>> "hexagon" in first.path
            True

        Args:
            batch: One that this loader has given. The default is the latest.
        """
        self._check_open()
        return self._connected().origins(*self._outgoing.find(batch))

    def state_dict(self) -> dict[str, Any]:
        """Gives what has been consumed, as small JSON that is the same on every rank at a step.

        With a sampler, it also has that sampler's state, which may be this rank's own.

        Examples:
            >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"))
            >>> before, after = fl.Loader(pipeline, 16), fl.Loader(pipeline, 8)
            >>> first = next(iter(before))
            >>> after.load_state_dict(before.state_dict())
            >>> next(iter(after)).step
            1
        """
        return self._state_at(self._progress.cursor)

    def load_state_dict(self, state: Mapping[str, Any], allow_changes: bool | None = None) -> None:
        """Makes the next loop go on from a checkpoint, at any world size or batch size.

        Call it on every rank. A state from other data is a `StateError`.

        Args:
            state: What `state_dict` gave. Its seed replaces this Loader's.
            allow_changes: Whether a `Stream` may have other weights and parts than the state has.
                Each part then goes on from its own count. The default is the Loader's argument.
        """
        self._follow_data()
        self._open_as(Opening.of(state))
        session = self._connected()
        data = session.description
        if self._listing is not None or "sampler" in state:
            self._load_for_sampler(state)
            return
        sources = [
            each.WhichOneof("kind") or "" for each in sources_in(session.spec.pipeline.source)
        ]
        allows = self._given.allow_changes if allow_changes is None else allow_changes
        start, saved = session.progress.cursor, Cursor.saved_in(state)
        cursor = start.restored(
            state, data.fingerprint, sources, allows, labels_of(data), session.evened_from
        )
        cursor.check_lengths(data.lengths_change)
        if cursor.current.steps != cursor.later.steps:
            session.check_steps(cursor.current.steps)
        session.progress.load(cursor, History.of(state, saved).resumed(saved, cursor))

    def stats(self) -> dict[str, Any]:
        """Counts, where the time went, and why the trainer waited, since the Loader was made.

        For a `Stream`, `parts` has each part's `samples`, `tokens` and `passes`. Those are for all
        the ranks, since the stream began.
        """
        return self._stats.as_dict()

    def close(self) -> None:
        """Leaves the job. Batches that were handed out stay valid.

        The end of a `with` block does this too, and so does the garbage collector.
        """
        self._closed, self._ahead = True, None
        if self._uploader is not None:
            self._uploader.close()
        if self._session is not None:
            self._session.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise SpecError(
            "a Loader cannot be pickled; save its state_dict(), or make it in the child"
        )

    def _state_at(self, cursor: Cursor) -> dict[str, Any]:
        session = self._connected()
        state = cursor.to_state(session.description.fingerprint, session.opening)
        if self._listing is None:
            return state | session.progress.history.to_state(cursor)
        sampler = self._listing.to_state(cursor, self._options.cut(), session.description.size)
        return state | {"version": SAMPLER_VERSION, "sampler": sampler}

    def _load_for_sampler(self, state: Mapping[str, Any]) -> None:
        session = self._connected()
        if self._listing is None or "sampler" not in state:
            theirs, ours = ("a sampler", "none")[:: 1 if self._listing is None else -1]
            raise StateError(
                f"this Loader has {ours}, and the one that saved this state had {theirs}. Give it "
                "the same arguments, or begin an epoch with set_epoch()"
            )
        cursor = session.progress.cursor.restored_for_sampler(state, session.spec.fingerprint)
        self._listing.load(state["sampler"], cursor, self._options.cut())
        session.discard_prefetched()
        session.progress.load(cursor)

    def _tell_sampler(self, epoch: int) -> None:
        if sampling := self._given.sampling:
            sampling.set_epoch(epoch)

    def _present_options(self) -> Options:
        return self._options if self._session else self._settled(self._given)

    def _begin(self, batch: Batch) -> Callable[[], _Output]:
        """Starts to put a batch in its final form. For a GPU, this is called a step early."""
        raise NotImplementedError

    @property
    def _collates(self) -> bool:
        """Whether the batch is taken apart into samples on the host, for a function to join."""
        return False

    @property
    def _takes_levels(self) -> bool:
        return self._options.device != "cpu" and not self._collates

    def _unwanted_among(self, described: Sequence[Field]) -> list[str]:
        """The fields that no output is made of, which the workers then do not decode."""
        return []

    def _settled(self, options: Options) -> Options:
        """The options, with what a framework knows only when the Loader is first used."""
        return options

    def _follow_data(self) -> None:
        """Called before an epoch's first batch, for data that the trainer may have changed."""

    def _follow_pipeline(self, pipeline: Pipeline) -> None:
        """What was made ahead is dropped even if it is the same, as its files may have changed."""
        if pipeline != self._given.pipeline:
            self._given = replace(self._given, pipeline=pipeline)
            self._settle_again()
        elif self._session is not None:
            self._session.discard_prefetched()

    def _open_as(self, saved: Opening) -> None:
        """Has the data opened as it was for a checkpoint, even if that takes a pass over it."""
        if self._session is None or self._session.opening != saved:
            self._given = replace(self._given, layout=saved.layout, pins=saved.pins)
            self._settle_again(keeps_place=False)

    def _find_peers(self, session: Session) -> Peers | None:
        return Peers.of(self._options, session.spec, session.description)

    def _settle_again(self, keeps_place: bool = True) -> None:
        """Connects anew if the data or the ranks are no longer those that it connected with."""
        if (earlier := self._session) is None:
            return
        if (options := self._settled(self._given)) == self._options:
            return
        self._check_open()
        # One rank may find its data changed and another not, so that must not pair them anew.
        if replace(options, pipeline=self._options.pipeline) != self._options:
            self._peers = None
        self._disconnect()  # First, as a job's name is free only once it is left.
        self._session = self._ahead = None
        try:
            if keeps_place:
                session = self._connected()
                classes = labels_of(session.description)
                session.progress.take_over(earlier.progress, classes, session.evened_from)
        except BaseException:
            self.close()  # A later call would begin at epoch 0.
            raise

    def _upload(self, kind: Callable[[str], Uploader], values: Any) -> Pending:
        if self._options.device == "cpu":
            return lambda: values
        self._uploader = self._uploader or kind(self._options.device)
        return self._uploader.begin(values)

    def _connected(self) -> Session:
        if self._session is None:
            self._check_open()
            self._options = self._settled(self._given)
            given = self._options, self._stats, self._takes_levels
            self._session = Session(
                *given, listing=self._listing, unwanted_among=self._unwanted_among
            )
            self._disconnect = weakref.finalize(self, self._session.close)
            self._peers = self._peers or self._find_peers(self._session)
        return self._session

    def _check_open(self) -> None:
        if self._closed:
            raise FeedlineError("this Loader is closed")

    @property
    def _progress(self) -> Progress:
        return self._connected().progress

    def _next(self, current_pass: _Pass[_Output]) -> _Output:
        self._check_open()
        if is_new := current_pass.is_new:
            self._follow_data()
            current_pass.is_new = False
        self._progress.take_up(current_pass.number)
        if (cursor := self._progress.step_for(current_pass.number)) is None:
            current_pass.finished = True
            raise StopIteration
        following, has_step = self._connected().after(cursor, is_new)
        outputs = [self._output(cursor, following)] if has_step else []
        if following.epoch != cursor.epoch and self._progress.is_at_loop_start:
            _possible_peeks.add(current_pass)
        self._advance(cursor, following)
        current_pass.finished = following.epoch != cursor.epoch
        if not outputs:
            raise StopIteration
        return outputs[0]

    def _next_of_stream(self) -> _Output:
        self._check_open()
        if not self._progress.cursor.position:
            self._follow_data()
        while True:
            following, has_step = self._connected().after(
                cursor := self._progress.step_for_stream()
            )
            if has_step:
                break
            if not cursor.step:
                raise SpecError("the sampler gave no batch in a whole epoch, so stream() has none")
            self._advance(cursor, following)
        output = self._output(cursor, following)
        self._advance(cursor, following)
        return output

    def _output(self, cursor: Cursor, following: Cursor) -> _Output:
        session, ahead, self._ahead = self._connected(), self._ahead, None
        if self._peers is not None:
            self._peers.check(cursor, following)
        delivery = session.take(cursor, following)
        if ahead is None or ahead[0] is not delivery:
            ahead = self._begun(cursor, delivery)
        # The trainer may change what its function does between two epochs.
        is_known = following.epoch == cursor.epoch or not self._collates
        if self._options.device != "cpu" and is_known and (upcoming := session.peek()):
            with contextlib.suppress(Exception):  # It is tried again, and raised, at its own step.
                self._ahead = self._begun(following, upcoming)
        self._outgoing.add(output := ahead[2](), ahead[1])
        return output

    def _begun(
        self, cursor: Cursor, delivery: Delivery
    ) -> tuple[Delivery, Sent, Callable[[], _Output]]:
        batch = self._connected().batch_of(cursor, delivery)
        return delivery, (batch._order, batch.epoch, batch.ids), self._begin(batch)

    def _advance(self, cursor: Cursor, following: Cursor) -> None:
        if following.epoch != cursor.epoch:
            self._connected().end_epoch(cursor.epoch)
        self._progress.advance(following)


class _Pass(Iterator[_Output]):
    """Not a generator: after an error, the next call tries the same step again."""

    def __init__(self, loader: BaseLoader[_Output], number: int) -> None:
        self._loader = loader
        self.number = number
        self.is_new, self.finished = True, False

    def __next__(self) -> _Output:
        if not self.finished:
            return self._loader._next(self)
        # `zip` asks only its first loader for more, and the others must stay in that one's epoch.
        for each in list(_possible_peeks):
            each._loader._progress.exhaust(each.number)
        raise StopIteration


# Loops that are still referred to, and whose first batch ended their epoch.
_possible_peeks: weakref.WeakSet[_Pass[Any]] = weakref.WeakSet()


class _Stream(Iterator[_Output]):
    """Not a generator either."""

    def __init__(self, loader: BaseLoader[_Output]) -> None:
        self._loader = loader

    def __next__(self) -> _Output:
        return self._loader._next_of_stream()


class Loader(BaseLoader[Batch]):
    """Iterates over one rank's batches. Each `for` loop is one epoch.

    It connects at first use, and is for one thread. A Loader that was in use before a `fork`
    belongs to the parent.

    Examples:
        >>> pipeline = fl.Pipeline(fl.sources.ImageFolder("data/shapes"), [fl.ops.Resize((32, 32))])
        >>> with fl.Loader(pipeline, batch_size=16) as loader:
        ...     {batch["image"].shape[1:] for batch in loader}
        {(32, 32, 3)}

    Args:
        pipeline: The samples, and what is done to them.
        batch_size: The samples of one rank's batch. Give this, `global_batch_size` or
            `batch_budget`.
        global_batch_size: The samples of all the ranks' batches together. The ranks need not
            divide it evenly.
        shuffle: Whether each epoch has a new random order.
        shuffle_block: `"auto"` shuffles by the format's own blocks, such as Parquet's row groups
            or runs of a tar, and has one rank read each. Tables and `Packed` over 4 GiB get that
            by default. A number shuffles by blocks of that many samples, which all ranks share.
        seed: Decides the order and every random draw. All the ranks need the same.
        rank: This process's number, from 0. By default it comes from the framework,
            `torch.distributed` or the launcher.
        world_size: The number of ranks, found as `rank` is. With 1, this process gets all the
            samples.
        address: `host:port` or `unix:PATH`, or several with commas for a coordinator's replicas.
            The default is `FEEDLINE_ADDRESS`, or else a private server.
        job: The name that operators see, which makes the ranks one job, so that shards can move
            between them. Give each of a trainer's Loaders its own name.
        last_batch: What to do when the samples do not fill an epoch's last step. `"partial"`
            gives shorter batches. If that step has fewer samples than ranks, it borrows some
            from the steps before, and only if those have too few is a batch empty. `"pad"`
            fills it with repeated samples, for which `batch.valid` is false. `"drop"` leaves
            it out.
        sharding: Which samples of a step a rank gets. With `"interleaved"` the ranks take turns.
            With `"blocked"` each has consecutive ones, so their batches, end to end, are in
            order. With `"contiguous"`, shard `i` is MXNet's `Dataset.shard(num_shards, i)`, and
            is shuffled within itself.
        num_shards: How many shards the ranks share, by default one each. More allow an operator
            to make smaller moves.
        max_batch_size: A move of shards is refused if a rank's batches would grow past this. The
            default is its batch size.
        bucket_by: A ragged field. Samples whose lengths of it are alike go in one batch. For
            images after `ResizeToBucket`, each batch is a dense array of one bucket.
        padded: The ragged fields to pad into dense arrays: `True` for all, their names, or a
            dict of their fills. Each then has a field `NAME_lengths` too.
        on_error: `"raise"` makes a bad sample a `SampleError`. With `"skip"` it is logged and
            counted, and its batch is one shorter. Under `last_batch="pad"` its row is blank and
            not valid instead.
        max_skipped: Skipping more than this in an epoch, or in a stream, is an error. The default
            is 1% of the rank's samples, and at least 16. Samples that a scan of the source leaves
            out are limited only by a number that you pass.
        transport: `"shm"` for shared memory, or `"grpc"`. `"auto"` takes shared memory where
            that reaches the worker.
        device: `"cuda"` or `"cuda:N"` gives arrays on that card.
        timeout: The longest wait in seconds, after which an error says what was awaited. It
            begins again whenever indexing or compiling advances.
        token: The server's token. The default is `FEEDLINE_TOKEN`.
        tls: The certificates. The default is from `FEEDLINE_TLS_CA`, `_CERT` and `_KEY`.
        replicas: How many consecutive ranks get the same batches, for tensor or pipeline
            parallelism.
        batch_budget: The most that a batch's rows times its longest row may be, in tokens or in
            seconds of sound. The field is `bucket_by`, by default `tokens`.
        allow_changes: The default of `load_state_dict`'s, for a framework that calls that itself.
        padding_free: Whether a batch's tokens come as one row with no padding, as flash attention
            takes them. That adds `positions`, `segments`, `cu_seq_lens` and `max_seq_len`.
        token_weight: Whether batches have a `token_weight`. On several ranks the workers then count
            the `labels` of every sample first, and keep the counts in the index.
        sampler: Any iterable of ids, which is gone through once in each epoch. It runs in the
            trainer and is this rank's own, so nothing is shuffled or sharded. An id that comes
            twice has new draws.
        batch_sampler: The same, but it gives a list of ids for each batch, in place of a batch
            size.
    """

    def _begin(self, batch: Batch) -> Callable[[], Batch]:
        if self._options.device == "cpu":
            return lambda: batch
        fields = self._upload(CupyUploader, batch._fields)
        return lambda: batch._with_fields(fields())
