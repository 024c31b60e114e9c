"""Where a Loader is in its epochs: the rules for loops, jumps and checkpoints.

It has no I/O and no clock. The Loader tells it what the program did, and reads the cursor.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence

from feedline.errors import FeedlineError, SpecError
from feedline.loader.cursor import Cursor
from feedline.loader.history import History
from feedline.loader.machine import State, Transitions

# A peek is a loop that is left after one batch. More than this many in a row are training steps.
_HARMLESS_PEEKS = 2


class Loop(State):
    # No iterator is in use. The next one begins at the cursor.
    BETWEEN = enum.auto()
    # An iterator exists, but has not been asked for a batch. It goes along with a jump.
    BEGUN = enum.auto()
    # It has been asked. A jump outdates it, and a new one ends its epoch.
    RUNNING = enum.auto()
    # The last batch went to a stream. A new iterator begins at the cursor.
    STREAMING = enum.auto()


class Resume(State):
    NONE = enum.auto()
    # A checkpoint was loaded, and naming its epoch must not lose its position.
    LOADED = enum.auto()
    # The program named the epoch that the checkpoint had just finished, so one loop is empty.
    EMPTY_LOOP_DUE = enum.auto()


LOOP = Transitions(
    {
        Loop.BETWEEN: {"iterate": Loop.BEGUN, "jump": Loop.BETWEEN, "stream": Loop.STREAMING},
        Loop.BEGUN: {
            "iterate": Loop.BEGUN,
            "jump": Loop.BEGUN,
            "next": Loop.RUNNING,
            "stream": Loop.STREAMING,
        },
        Loop.RUNNING: {
            "iterate": Loop.BEGUN,
            "jump": Loop.BETWEEN,
            "next": Loop.RUNNING,
            "end epoch": Loop.BETWEEN,
            "stream": Loop.STREAMING,
        },
        Loop.STREAMING: {
            "iterate": Loop.BEGUN,
            "jump": Loop.BETWEEN,
            "end epoch": Loop.STREAMING,
            "stream": Loop.STREAMING,
        },
    }
)
RESUME = Transitions(
    {
        Resume.NONE: {"load": Resume.LOADED, "name another": Resume.NONE, "end epoch": Resume.NONE},
        Resume.LOADED: {
            "load": Resume.LOADED,
            "name its epoch": Resume.LOADED,
            "name the one before": Resume.EMPTY_LOOP_DUE,
            "name another": Resume.NONE,
            "end epoch": Resume.NONE,
        },
        Resume.EMPTY_LOOP_DUE: {
            "load": Resume.LOADED,
            "name its epoch": Resume.LOADED,
            "name the one before": Resume.EMPTY_LOOP_DUE,
            "name another": Resume.NONE,
            "loop": Resume.LOADED,
        },
    }
)


class Progress:
    """Only the trainer's thread changes it. Any thread may read `cursor`."""

    def __init__(self, start: Cursor) -> None:
        # The next step to deliver.
        self.cursor = start
        self.history = History()
        self.loop, self.resume = Loop.BETWEEN, Resume.NONE
        # How many loops in a row were peeks.
        self._peeks = 0
        # The last loop's first batch ended its epoch, and it has not been asked for another.
        self._may_be_peek = False
        self._has_checkpoints_seed = False
        # The number of the only iterator that may be used.
        self._iterator = 0
        # The one whose epoch a skip has ended.
        self._overtaken: int | None = None
        # Where the loop in use began, and where the loaded checkpoint was.
        self._loop_start = self._checkpoint = start
        # The number, the place and the start of a loop that `announce` has interrupted.
        self._interrupted: tuple[int, Cursor, Cursor] | None = None

    @property
    def is_at_loop_start(self) -> bool:
        """Whether the step at the cursor is the first of a running loop."""
        return self.loop is Loop.RUNNING and self.cursor == self._loop_start

    def iterate(self) -> int | None:
        """Begins a loop. Returns its iterator's number, or None if it is to be empty."""
        self._interrupted = None
        if self._takes_empty_loop():
            return None
        if self._may_be_peek or (self.loop is Loop.RUNNING and self.cursor != self._loop_start):
            self._leave_loop()
        self._loop_start, self._iterator = self.cursor, self._iterator + 1
        self.loop = LOOP.after(self.loop, "iterate")
        return self._iterator

    def step_for(self, iterator: int) -> Cursor | None:
        """Returns the step that an iterator is to deliver, or None if its loop is over."""
        if iterator == self._overtaken:
            return None
        if iterator != self._iterator:
            raise FeedlineError(
                "this iterator is out of date: the Loader has since begun another loop, or jumped"
            )
        if self._takes_empty_loop():
            return None
        self.loop = LOOP.after(self.loop, "next")
        return self.cursor

    def step_for_stream(self) -> Cursor:
        """Streams have no place of their own, so each goes on from the cursor. It ends any loop."""
        self._takes_empty_loop()
        self.exhaust(self._iterator)
        self._interrupted = None
        self._iterator += self.loop is not Loop.STREAMING
        self.loop = LOOP.after(self.loop, "stream")
        self._loop_start, self._peeks = self.cursor, 0
        return self.cursor

    def advance(self, following: Cursor) -> None:
        """The step was delivered. Until this is called, `step_for` gives the same one."""
        if following.epoch != self.cursor.epoch:
            may_be_peek = self.is_at_loop_start and bool(self.cursor.remaining)
            # After a peek, naming the checkpoint's epoch must still keep its position.
            resume = self.resume if may_be_peek else RESUME.after(self.resume, "end epoch")
            # The calls come first. Ctrl-C can land in a call, but not between the assignments.
            self.loop, self.resume = LOOP.after(self.loop, "end epoch"), resume
            self._may_be_peek = may_be_peek
            self._peeks *= may_be_peek
        self.cursor = following

    def exhaust(self, iterator: int) -> None:
        """This iterator's loop has run to its end, so it was no peek."""
        if iterator == self._iterator and self._may_be_peek:
            self.resume = RESUME.after(self.resume, "end epoch")
            self._peeks, self._may_be_peek = 0, False

    def load(self, checkpoint: Cursor, history: History | None = None) -> None:
        self.resume, self._checkpoint = RESUME.after(self.resume, "load"), checkpoint
        self._has_checkpoints_seed, self.history = True, history or self.history
        self._jump(checkpoint)

    def skip(self, steps: int, skipped: Callable[[Cursor, int], Cursor] = Cursor.skipped) -> None:
        """As if its checkpoint were loaded, except that a running loop goes on in its epoch."""
        start = self.cursor
        if start.is_stream and steps >= start.remaining:
            raise SpecError(f"a Stream has {start.remaining} steps left, so it cannot skip {steps}")
        if (target := skipped(start, steps)) == start:
            return
        self.history = self.history.with_skip(start, target)
        self.resume, self._checkpoint = RESUME.after(self.resume, "load"), target
        if self.loop is Loop.RUNNING and target.epoch == start.epoch:
            self.cursor, self._loop_start, self._peeks = target, target, 0
            return
        self._overtaken = self._iterator if self.loop is Loop.RUNNING else self._overtaken
        self._jump(target)

    def take_over(self, earlier: Progress, classes: Sequence[str], evened_from: int | None) -> None:
        """Goes on from a Loader's earlier connection, which had other data or other ranks."""

        def carried(cursor: Cursor) -> Cursor:
            if cursor.position:
                state = cursor.to_state("")
                return start.restored(state, "", classes=classes, evened_from=evened_from)
            return start.at(cursor.epoch)

        start = self.cursor
        if earlier._has_checkpoints_seed:
            start = start.with_seed(earlier.cursor.later.order.seed)
        cursor = carried(earlier.cursor)
        saved = cursor if earlier.resume is Resume.NONE else carried(earlier._checkpoint)
        vars(self).update(vars(earlier))
        self.cursor, self._loop_start, self._checkpoint = cursor, cursor, saved
        self.history = self.history.resumed(earlier.cursor, cursor)
        self._interrupted = None

    def place(self, epoch: int, step: int) -> Cursor:
        """Steps are numbered as in their batches, also in an epoch that was resumed."""
        saved = self._checkpoint
        start = saved if step and epoch == saved.epoch else self.cursor.at(epoch)
        steps = start.current.steps
        if not steps.first <= step < steps.stop:
            cause = ", as the steps before had another batch size" * (step < steps.first)
            raise SpecError(
                f"step must be from {steps.first} to {steps.stop - 1} in epoch {epoch}, not "
                f"{step}{cause}"
            )
        return Cursor.of(epoch, step, start.current, start.later, start.count_groups)

    def begin_epoch(self, epoch: int) -> None:
        """As `set_epoch`, whatever checkpoint was loaded."""
        self.resume = RESUME.after(self.resume, "name another")
        self.set_epoch(epoch, 0)

    def set_epoch(self, epoch: int, step: int) -> None:
        if self.cursor.is_stream:  # Frameworks name epochs whatever the data is.
            if step:
                raise SpecError("a Stream has no epochs; use skip(), or load_state_dict()")
            return
        event, saved = "name another", self._checkpoint
        if self.resume is not Resume.NONE and step == 0:
            if epoch == saved.epoch:
                event = "name its epoch"
            # A loop that saved on an epoch's last batch knows the state by that epoch's number.
            elif (epoch + 1, 0) == (saved.epoch, saved.position):
                event = "name the one before"
        target = self.place(epoch, step) if event == "name another" else saved
        self.resume = RESUME.after(self.resume, event)
        if self._may_be_peek:
            self._peeks, self._may_be_peek = 0, False
        if step == 0 and epoch == saved.epoch:
            self._checkpoint = target
        # Naming the present place must not disturb a loop that began there.
        if target != self.cursor or (self.loop is not Loop.BETWEEN and target != self._loop_start):
            self.history = self.history.before(target)
            self._jump(target)

    def announce(self, epoch: int) -> None:
        """As `set_epoch`, but a running loop may go on instead, as with torch's samplers."""
        place = self._iterator, self.cursor, self._loop_start
        running = place if self.loop is Loop.RUNNING else self._interrupted
        self.set_epoch(epoch, 0)
        self._interrupted = running if self.loop is Loop.BETWEEN else None

    def take_up(self, iterator: int) -> None:
        """Goes back to where this iterator was, if `announce` has interrupted it."""
        if self._interrupted is not None and self._interrupted[0] == iterator:
            _, cursor, start = self._interrupted
            self._jump(cursor)
            self._loop_start = start  # Or its next batch would count as a peek.
            self._iterator, self.loop = iterator, LOOP.after(self.loop, "iterate")

    def _jump(self, target: Cursor) -> None:
        self._interrupted = None
        self.loop = LOOP.after(self.loop, "jump")
        if self.loop is Loop.BETWEEN:
            self._iterator += 1
        self.cursor, self._loop_start, self._peeks, self._may_be_peek = target, target, 0, False

    def _leave_loop(self) -> None:
        has_ended, self._may_be_peek = self._may_be_peek, False
        is_peek = has_ended or self.cursor.step == self._loop_start.step + 1
        peeks = self._peeks + 1 if is_peek else 0
        if 0 < peeks <= _HARMLESS_PEEKS:
            self.cursor, self._peeks = self._loop_start, peeks
        elif has_ended:
            self.resume, self._peeks = RESUME.after(self.resume, "end epoch"), peeks
        else:
            after = self.cursor.at(self.cursor.epoch + 1), RESUME.after(self.resume, "end epoch")
            self.cursor, self.resume, self._peeks = *after, peeks

    def _takes_empty_loop(self) -> bool:
        if self.resume is not Resume.EMPTY_LOOP_DUE:
            return False
        self.resume = RESUME.after(self.resume, "loop")
        return True
