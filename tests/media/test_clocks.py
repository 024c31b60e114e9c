"""Sound and frames go by their timestamps, where counting them would give something else."""

import numpy as np
import pytest
import soxr

import feedline as fl
from direct import sound
from feedline_server.codecs.clocks import clock_of
from feedline_server.sources.formats import recording_files
from recordings import clip, film, manifest, numbers_of, played, seen

ops = fl.ops
BOTH = {"video": "video", "audio": "video", "offset": "offset", "duration": "duration"}


def with_sound(folder, data, spans):
    manifest(folder, data, spans, "video")
    return fl.sources.Table(folder / "spans.json", BOTH).spans("video", "offset", None, "duration")


@pytest.mark.parametrize("longest", [0, 10**6])
def test_gaps_are_silent_and_overlaps_dropped(tmp_path, monkeypatch, longest):
    monkeypatch.setattr(recording_files, "LONGEST_READ", longest)
    shifts = [0] * 20 + [4000] * 20 + [3840] * 260
    data, wanted = film(300, shifts=shifts), np.zeros(99840, np.float32)
    for number, part in enumerate(played(data).reshape(-1, 320)):
        wanted[320 * number + shifts[number] :][:320] = part
    spans = [(0.6, 2), (0.9, 0.2), (1.2, 0.4), (11, 1)]
    alone = manifest(tmp_path / "alone", data, [*spans, (12.2, 0.28)])
    for source in with_sound(tmp_path, data, spans), alone:
        for ours, (start, seconds) in zip(sound(source)["audio"], spans, strict=False):
            part = wanted[round(8000 * start) :][: round(8000 * seconds)]
            np.testing.assert_array_equal(ours, part)
    np.testing.assert_array_equal(sound(alone)["audio"][4], wanted[97600:])
    uncut = fl.sources.Table(tmp_path / "spans.json", BOTH, whole_files=True).take(1)
    uncut = uncut.declare({"video": "video", "audio": "audio"})
    steps = [ops.SampleFrames(1, random=False), ops.AudioCrop(7, follows="video")]
    for rate, whole in (8000, wanted), (4000, soxr.resample(wanted, 8000, 4000)):
        ours = sound(uncut, [ops.Resample(rate), *steps])["audio"][0]
        part = np.pad(whole, (0, rate))[149 * rate // 25 :][: 7 * rate]
        np.testing.assert_allclose(ours, part, atol=1e-5)
    np.testing.assert_array_equal(sound(uncut)["audio"][0], played(data))


def test_rounding_jitter_and_a_clock_that_begins_again_move_no_sample():
    times, counts = np.arange(400) * 1024 / 44100, np.full(400, 1024)
    jitter = np.resize([0, 0.009, 0.004, -0.008], 400) * (np.arange(400) < 390)
    for each in times.round(3), times + jitter, times % 5:
        assert clock_of(each, counts, 44100, 0.001) is None
    # As in a fragmented MP4, whose first packet is stretched.
    clock = clock_of(times + 0.01 * (times > 0), counts, 44100, 1 / 44100)
    assert clock.tolist() == [[0, 0, 1024], [1465, 1024, 399 * 1024]]


@pytest.mark.parametrize("shown", [(0, 50, 100), (0, 50, 100, 101, 102, 103)])
def test_a_frame_that_is_held_into_a_span_is_on_show(tmp_path, shown):
    data, spans = film(150, shown=shown), [(0.5, 1), (0.5, 1.6)]
    source, whole, samples = with_sound(tmp_path, data, spans), seen(data), played(data)
    follow = ops.AudioCrop(0.5, follows="video", shortest=True)
    for steps, numbers in [
        ([ops.SampleFrames(4, fps=8)], [0, 0, 0, 0]),
        ([ops.SampleFrames(4, fps=2)], [0, 0, 0, 1]),
        ([ops.SampleFrames(8, uniform=True, random=False)], [0] * 7 + [1]),
        ([ops.SampleFrames(4, fps=2), ops.SampleFrames(2, 3)], [0, 1]),
    ]:
        made = sound(source, [*steps, follow])
        assert numbers_of(made["video"][0], whole) == [0] * len(numbers)
        assert numbers_of(made["video"][1], whole) == numbers
        np.testing.assert_array_equal(list(made["audio"]), [samples[4000:8000]] * 2)
    assert numbers_of(sound(source)["video"][1], whole) == [1]


@pytest.mark.parametrize("options", [{"rate": 5}, {"rate": 30, "form": "matroska"}])
def test_at_a_constant_rate_a_span_begins_with_its_first_whole_frame(tmp_path, options):
    rate, whole = options["rate"], seen(data := clip(12, **options))
    source = manifest(tmp_path, data, [(2.1 / rate, 4 / rate)], "video")
    for op in ops.SampleFrames(4, fps=rate), ops.SampleFrames(4, uniform=True):
        assert numbers_of(sound(source, [op])["video"][0], whole) == [3, 4, 5, 6]
