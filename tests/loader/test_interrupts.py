"""Ctrl-C, wherever it lands. Each test runs a trainer of its own."""

import pytest

from support import run_python

pytestmark = pytest.mark.slow

START = """
import gc, itertools, signal, sys, threading
import feedline as fl
from support import forever, summary, wait_until
pipeline = fl.Pipeline(fl.sources.ImageFolder(sys.argv[1]), [fl.ops.RandomResizedCrop(200)])
"""

# Python runs a signal's handler as a function begins, or after a call into C. A profile function
# sees those same moments, so raising from it tries each of them in turn.
EVERYWHERE = """
import inspect
tried, landed = set(), []
# The insides of gRPC and of threads, which run as streams open and close, are not ours to mend.
THREADS = {threading.Thread.start.__code__, threading.Thread.join.__code__}
MODULES = ("grpc", "_weakrefset")

def is_ours(frame):
    while frame.f_globals is not globals():
        if frame.f_code in THREADS or frame.f_globals["__name__"].startswith(MODULES):
            return False
        frame = frame.f_back
    return True

def interrupt_somewhere_new(frame, event, _):
    code = frame.f_code
    # Closing a generator is reported as a call, but looks for no signal.
    can_land = event == "c_return" or (event == "call" and not code.co_flags & inspect.CO_GENERATOR)
    place = code, frame.f_lasti, event, frame.f_back and frame.f_back.f_lasti
    if can_land and place not in tried and frame.f_globals is not globals() and is_ours(frame):
        tried.add(place)
        landed.append(f"{code.co_filename}:{frame.f_lineno}")
        raise KeyboardInterrupt

with fl.Loader(pipeline, 2) as undisturbed:
    expected = [summary(batch) for batch in undisturbed]
"""


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_ctrl_c_anywhere_in_a_step_is_raised_and_the_loop_goes_on_exactly(folder, transport):
    code = """
loader, calm = fl.Loader(pipeline, 2, transport=sys.argv[2]), 0
len(loader)
while calm < 5:
    loader.set_epoch(0)
    batches, received, calm = iter(loader), [], calm + 1
    while len(received) < len(expected):
        try:
            sys.setprofile(interrupt_somewhere_new)
            batch = None
            batch = next(batches)
            sys.setprofile(None)
            assert not landed, f"Ctrl-C was dropped at {landed}"
            received.append(summary(batch))
        except KeyboardInterrupt:
            assert not loader._session._membership._lock._is_owned(), landed
            assert loader.state_dict()["position"] == 2 * len(received), landed
            calm, landed = 0, []
    assert received == expected
assert len(tried) > 200
loader.close()
wait_until(lambda: threading.active_count() == 1)
"""
    run_python(START + EVERYWHERE + code, folder(26), transport)


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_second_ctrl_c_anywhere_in_the_cleaning_up_does_no_harm(folder, transport):
    code = """
from feedline.loader.transport.fetcher import Inbox
loader, wait = fl.Loader(pipeline, 2, transport=sys.argv[2], timeout=30), Inbox.next
def interrupted(*_):
    sys.setprofile(interrupt_somewhere_new)
    raise KeyboardInterrupt
while True:
    landed = []
    loader.set_epoch(0)
    assert [summary(batch) for batch in loader] == expected
    loader.set_epoch(0)
    Inbox.next = interrupted
    try:
        list(loader)
    except KeyboardInterrupt:
        sys.setprofile(None)
    Inbox.next = wait
    if not landed:
        break
assert len(tried) > 30
loader.close()
wait_until(lambda: threading.active_count() == 1)
"""
    run_python(START + EVERYWHERE + code, folder(26), transport)


def test_ctrl_c_while_connecting_leaves_no_rank_behind(folder):
    code = """
from feedline.loader.session import Session
def interrupt_between_parts(frame, event, argument):
    if event == "call" and frame.f_back.f_code is Session.__init__.__code__:
        interrupt_somewhere_new(frame, event, argument)
while True:
    with fl.Loader(pipeline, 2) as loader:
        try:
            sys.setprofile(interrupt_between_parts)
            len(loader)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            assert [summary(batch) for batch in loader] == expected
assert len(tried) > 20
wait_until(lambda: threading.active_count() == 1)
"""
    run_python(START + EVERYWHERE + code, folder(26))


def test_ctrl_c_as_a_stream_opens_does_not_hang(folder):
    code = """
start = threading.Thread.start
def interrupted(thread):
    if threading.current_thread() is threading.main_thread() and next(starts) == number:
        raise KeyboardInterrupt
    start(thread)
for number in range(3):
    with fl.Loader(pipeline, 2) as loader:
        len(loader)
        threading.Thread.start, starts = interrupted, itertools.count()
        try:
            next(iter(loader))
            assert number, "nothing was interrupted"
        except KeyboardInterrupt:
            pass
        threading.Thread.start = start
        gc.collect()
        assert len(list(loader)) == 13
"""
    run_python(START + code, folder(26))


def test_training_can_go_on_after_ctrl_c_with_no_wrong_batch(folder):
    code = """
expected = {s[:2]: s for s in map(summary, itertools.islice(forever(fl.Loader(pipeline, 2)), 13))}
loader = fl.Loader(pipeline, 2)
next(iter(loader))
signal.signal(signal.SIGALRM, signal.default_int_handler)
# Closed streams leave gRPC's own finalizers to the collector, and Python drops a Ctrl-C in those.
gc.disable()
for attempt in range(40):
    loader.set_epoch(0)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.0005 * (attempt + 1))
        for batch in forever(loader):
            pass
    except KeyboardInterrupt:
        loader.set_epoch(0)
        assert [summary(batch) for batch in loader] == list(expected.values())
"""
    run_python(START + code, folder(26))
