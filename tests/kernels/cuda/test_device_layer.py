"""What only the stand-in can show: launches, memory, contexts, and faults that it must catch."""

import mmap

import numpy as np
import pytest

import feedline as fl
import stand_in.machine
from comparing import PIPELINES, TRAINING, assert_same, mixed
from direct import compiled_of, make, source_of, upright
from feedline_server.codecs.images import inspect
from feedline_server.kernels.backend import Output, Rendering, Transient
from feedline_server.kernels.choose import choose_backend, run_in_turn
from feedline_server.kernels.cuda.device import CudaQueue
from feedline_server.kernels.pixel_plan import PixelPlan
from feedline_server.worker.cache import Cache, cached
from support import encode, picture


def open_card(device="cuda"):
    return choose_backend(device, 1 << 30, 1 << 30)


def render(backend, files, out):
    """Whole images, into a buffer of the caller's."""
    images, _ = inspect(files)
    offsets = np.arange(len(files) + 1) * (len(out) // len(files))
    backend.render(
        Rendering(images, [Output(PixelPlan(images.upright_sizes), out, offsets)]), run_in_turn
    )


@pytest.mark.parametrize(("name", "passes"), [("training", 1), ("ragged", 1), ("two passes", 2)])
def test_a_few_launches_serve_a_whole_batch(machine, tmp_path, name, passes):
    backend = open_card()
    machine.launches.clear()
    make(mixed(tmp_path), PIPELINES[name], backend)
    expected = ["decode_runs", "convert_colours", *["find_taps", "warp_pixels"] * passes]
    assert list(machine.launches) == expected


def test_views_are_made_on_the_card_from_one_upload(machine, tmp_path, monkeypatch):
    backend, uploads, real = open_card(), [], CudaQueue.upload
    monkeypatch.setattr(CudaQueue, "upload", lambda *given: uploads.append(real(*given)))
    machine.launches.clear()
    assert_same(source_of(tmp_path, [encode(picture(0))] * 5), PIPELINES["views"], backend)
    assert (len(uploads), list(machine.launches).count("decode_runs")) == (1, 1)


def test_a_worker_on_one_card_leaves_the_others_alone(machine, tmp_path):
    assert_same(mixed(tmp_path), TRAINING, open_card("cuda:1"))
    assert machine.contexts == {1}


def test_memory_stays_within_the_limit(machine, tmp_path):
    source = source_of(tmp_path, [encode(picture(n, 300, 200)) for n in range(20)])
    machine.capacity = 4 << 20
    assert_same(source, [], backend := choose_backend("cuda", 4 << 20, 0))
    assert backend.decoded_on_gpu == 2 + 20 and machine.bytes_in_use <= 1 << 20


@pytest.mark.parametrize(("capacity", "on_gpu"), [(600_000, 6), (0, 0)])
def test_a_full_card_changes_no_byte(machine, tmp_path, caplog, capacity, on_gpu):
    source = source_of(tmp_path, [encode(picture(n, 200, 200)) for n in range(6)])
    backend, machine.capacity = open_card(), capacity
    assert_same(source, [], backend)
    assert backend.decoded_on_gpu == 2 + on_gpu
    assert caplog.text.count("too little memory free") == 1


def test_an_outgoing_buffer_is_pinned_for_as_long_as_it_lives(machine):
    backend, buffer = open_card(), np.frombuffer(mmap.mmap(-1, 2 << 20), np.uint8)
    for _ in range(2):
        render(backend, [encode(picture(0))], buffer[64:][: 3 * 40 * 30])
    assert machine.pinned == {buffer.ctypes.data: 2 << 20}
    del buffer
    assert not machine.pinned and not machine.fault


def test_a_buffer_that_serves_once_is_not_pinned(machine):
    buffer = np.frombuffer(Transient(-1, 2 << 20), np.uint8)
    render(open_card(), [encode(picture(0))], buffer[64:][: 3 * 40 * 30])
    assert not machine.pinned


def test_a_refusal_to_pin_is_told_once_and_changes_no_byte(machine, caplog):
    backend, machine.refuses_to_pin, file = open_card(), True, encode(picture(0))
    for _ in range(2):
        out = np.frombuffer(mmap.mmap(-1, 2 << 20), np.uint8)[: 3 * 40 * 30]
        render(backend, [file], out)
        assert out.tobytes() == upright(file).tobytes()
    assert caplog.text.count("cannot pin host memory") == 1


def test_no_kernel_reads_what_a_damaged_jpeg_left_unwritten(machine, monkeypatch):
    """New memory is filled with one byte or another, and what the card gives back is the same."""

    def given_back(filling):
        monkeypatch.setattr(stand_in.machine, "NEW", filling)
        copies, backend = [], open_card()
        monkeypatch.setattr(CudaQueue, "_wait", lambda q: (wait(q), copies.append(out.copy())))
        render(backend, [harsh], out)
        assert backend.decoded_on_gpu == 2
        return copies[-1].tobytes()

    sound, wait = encode(picture(0, 64, 64), quality=100), CudaQueue._wait
    steps, out = sound.index(b"\xff\xdb") + 5, np.zeros(3 * 64 * 64, np.uint8)
    harsh = sound[:steps] + b"\xff" * 64 + sound[steps + 64 :]
    assert given_back(0x11) == given_back(0xEE)


def test_what_the_cpu_decodes_goes_to_the_card_only_for_more_than_a_resize(machine, tmp_path):
    backend, source = open_card(), source_of(tmp_path, [encode(picture(0), "PNG")] * 3)
    machine.launches.clear()
    assert_same(source, TRAINING, backend)
    assert not machine.launches
    assert_same(source, PIPELINES["jitter"], backend)
    assert "change_pixels" in machine.launches


def test_a_gpu_workers_cache_keeps_what_the_card_cannot_decode(machine, tmp_path):
    files = [encode(picture(n), form) for n, form in enumerate(["PNG", "JPEG", "WEBP"])]
    source, cache = source_of(tmp_path, files), Cache(1 << 30)
    pipeline = fl.Pipeline(source, TRAINING).to_proto()
    with cached(compiled_of(source, TRAINING, open_card()), pipeline, cache) as keeping:
        for epoch in range(3):
            assert_same(source, TRAINING, keeping, epoch=epoch)
    assert (cache.misses, cache.hits) == (2, 4)


@pytest.mark.parametrize("form", ["PNG", "JPEG"])
def test_no_earlier_batch_shows_in_place_of_a_bad_image(backend, form):
    good = encode(picture(0), form)
    for bad in (b"", good[:200]):
        render(backend, [good] * 3, out := np.zeros(3 * 3600, np.uint8))
        render(backend, [good, bad, good], out)
        assert out.reshape(3, -1).any(axis=1).tolist() == [True, False, True]


def test_the_probe_refuses_a_card_that_computes_wrongly_or_is_full(machine):
    real = machine.run_kernel
    machine.run_kernel = lambda library, name, *rest: (
        name == "count_levels" or real(library, name, *rest)
    )
    with pytest.raises(fl.SpecError, match="bytes differ from the CPU's"):
        open_card()
    machine.capacity = 0
    with pytest.raises(fl.SpecError, match="it is full"):
        open_card()


def test_a_planted_missing_wait_is_caught(machine, monkeypatch):
    monkeypatch.setattr(CudaQueue, "_wait", lambda queue: queue._done.record(queue._stream))
    with pytest.raises(fl.SpecError, match="bytes differ from the CPU's"):
        open_card()


def test_a_planted_early_free_is_caught(machine, monkeypatch):
    wait = CudaQueue._wait
    monkeypatch.setattr(
        CudaQueue, "_wait", lambda queue: (setattr(queue, "_memory", None), wait(queue))
    )
    with pytest.raises(fl.SpecError, match="freed before its work had run"):
        open_card()


def test_a_call_that_the_installed_cupy_would_refuse_is_caught(machine):
    import cupy

    for call in (
        lambda: cupy.cuda.runtime.memsetAsync(0, 0, 8),
        lambda: cupy.cuda.Memory(8.0),
        lambda: cupy.RawModule(code="", options=["--fmad=false"]),
        lambda: cupy.cuda.Event(blocking=True),
    ):
        with pytest.raises(TypeError):
            call()
