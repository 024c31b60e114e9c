"""How a worker divides its threads and its memory, with no processes."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import feedline as fl
from direct import make, source_of
from feedline.wire import limits, names
from feedline_server.codecs.sandbox import Sandbox
from feedline_server.system.context import CancelledError, Context, LargeTask
from feedline_server.worker.pool import Account, FairPool
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.tenants import Budgets, Tenants, WorkingMemory
from support import AUGMENT, encode, picture, wait_until

NEVER = threading.Event()


@contextlib.contextmanager
def held(pool):
    """Keeps a pool of one thread busy, so that tasks queue. Gives a way to submit them."""
    has_begun, may_end = threading.Event(), threading.Event()
    with ThreadPoolExecutor(8) as callers:

        def submit(account, turn, tasks, cancelled=NEVER):
            queued = len(account.tasks) + len(tasks)
            future = callers.submit(pool.run, account, turn, tasks, cancelled)
            wait_until(lambda: len(account.tasks) == queued)
            return future

        callers.submit(pool.run, Account(), 0, [lambda: (has_begun.set(), may_end.wait())], NEVER)
        has_begun.wait()
        try:
            yield submit
        finally:
            may_end.set()


def test_jobs_get_equal_time_whatever_their_tasks_cost_and_however_many_they_queue():
    pool, ran = FairPool(1, 0), []

    def compute(job, seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass
        ran.append(job)

    with held(pool) as submit:
        dear = Account()
        for turn in range(4):
            submit(dear, turn, [partial(compute, "dear", 0.02)] * 5)
        submit(Account(), 9, [partial(compute, "cheap", 0.002)] * 100)
    last_cheap = max(place for place, job in enumerate(ran) if job == "cheap")
    assert 8 <= ran[:last_cheap].count("dear") <= 13


def test_time_in_users_code_counts_against_its_job():
    pool, ran, coding, plain = FairPool(1, 0), [], Account(), Account()
    pool.charge(coding, 0.4)
    assert not pool.is_ahead(coding)
    with held(pool) as submit:
        submit(coding, 1, [partial(ran.append, "coding")])
        submit(plain, 2, [partial(ran.append, "plain")] * 3)
        assert pool.is_ahead(coding) and not pool.is_ahead(plain)
    assert ran == ["plain"] * 3 + ["coding"]


def test_a_cancelled_batchs_tasks_never_run():
    pool, ran, account, cancelled = FairPool(1, 0), [], Account(), threading.Event()
    with held(pool) as submit:
        dropped = submit(account, 1, [partial(ran.append, 1)] * 3, cancelled)
        submit(account, 2, [partial(ran.append, 2)])
        cancelled.set()
        pool.drop(account, 1)
        assert isinstance(dropped.exception(), CancelledError)
    assert ran == [2]


def test_large_tasks_stay_within_the_scratch_and_one_over_it_runs_alone():
    pool, running, totals = FairPool(4, 100), [], []

    def decode(size):
        running.append(size)
        time.sleep(0.005)  # The work itself.
        totals.append(running.copy())
        running.remove(size)

    sizes = [40, 40, 40, 250, 40, 60, 40] * 3
    pool.run(Account(), 0, [LargeTask(partial(decode, n), n) for n in sizes], NEVER)
    assert len(totals) == len(sizes)
    assert all(sum(each) <= 100 or each == [250] for each in totals)


def test_jobs_that_hang_with_memory_in_hand_leave_some_for_the_next():
    memory = WorkingMemory(1024)
    with contextlib.ExitStack() as stack:
        granted = [stack.enter_context(memory.lease(job, 0, 9999, 1, NEVER)) for job in range(8)]
        assert granted == [512, 256, 128, 64, 32, 16, 8, 4]
        (cancelled := threading.Event()).set()
        with pytest.raises(CancelledError), memory.lease(0, 1, 100, 1, cancelled):
            pass
    assert memory.bytes == 0


class Tight(Context):
    slices = 0

    def memory(self, wanted, least):
        self.slices += 1
        return contextlib.nullcontext(3 * least)


@pytest.mark.parametrize(
    "ops", [AUGMENT, [], [fl.ops.Views({"a": AUGMENT, "b": [fl.ops.Resize(9)]})]]
)
def test_a_batch_that_is_made_in_slices_is_the_same(tmp_path, ops):
    files = [encode(picture(n, 40 + n, 30)) for n in range(20)]
    source = source_of(tmp_path, [*files[:9], b"no image", *files[9:]])
    (whole, failures), (sliced, same) = make(source, ops), make(source, ops, context=(t := Tight()))
    assert t.slices > 5 and list(failures) == [9] and same == failures
    for name, column in whole.items():
        assert len(column) == len(sliced[name]) == 20
        assert all(map(np.array_equal, column, sliced[name]))


@pytest.fixture
def tenants():
    return Tenants(WorkerSettings("", "", (), threads=1), Budgets.of(1 << 30), Sandbox())


def test_the_ranks_of_a_job_are_one_tenant_even_with_no_name(tenants):
    pipeline = fl.Pipeline(fl.sources.ImageFolder("a")).to_proto()
    jobs = [*map(names.unnamed, range(8)), names.unnamed(0), "named", "named", "other"]
    with contextlib.ExitStack() as stack:
        held_by = [stack.enter_context(tenants.holding(job, pipeline)) for job in jobs]
        assert [held_by.index(each) for each in held_by] == [0] * 8 + [8, 9, 9, 11]
    assert not tenants.all


def test_jobs_with_code_are_limited(tenants):
    pipeline = fl.Pipeline(fl.sources.Dataset("users_code:Numbers", size=1)).to_proto()
    with contextlib.ExitStack() as stack:
        for number in range(limits.JOBS_WITH_CODE):
            stack.enter_context(tenants.holding(str(number), pipeline))
        with pytest.raises(fl.LimitError, match="add workers"):
            stack.enter_context(tenants.holding("one more", pipeline))
