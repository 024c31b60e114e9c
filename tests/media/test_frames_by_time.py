import numpy as np
import pytest

import feedline as fl
from direct import dataset, make, sound
from feedline_server.sources.formats import recording_files
from recordings import (
    UNEVEN,
    clip,
    film,
    frame_times,
    manifest,
    numbers_of,
    played,
    seen,
    video_folder,
)

ops = fl.ops


def picked(source, whole, *steps):
    return np.array([numbers_of(frames, whole) for frames in sound(source, steps)["video"]])


@pytest.mark.parametrize("options", [{}, {"form": "matroska", "rate": 30}, {"times": UNEVEN}])
def test_frames_at_a_rate_are_those_on_show(tmp_path, options):
    source = video_folder(tmp_path, [data := clip(60, **options)]).repeat(8)
    whole, times = seen(data), frame_times(data)
    for fps in 10, 30, 70:
        numbers = picked(source, whole, ops.SampleFrames(6, fps=fps))
        wanted = times[numbers[:, :1]] + np.arange(6) / fps
        np.testing.assert_array_equal(numbers, np.searchsorted(times, wanted + 0.00105) - 1)
        assert len(set(numbers[:, 0])) > 4 and wanted.max() < times[-1] + np.diff(times).max()


def test_frames_within_a_span(tmp_path):
    source, whole = manifest(tmp_path, data := clip(60), [(0.4, 1.6)], "video"), seen(data)
    for op, numbers in [
        (ops.SampleFrames(3, fps=5, random=False), [24, 29, 34]),
        (ops.SampleFrames(4, fps=1), [10, 35, 49, 49]),
        (ops.SampleFrames(4, uniform=True, random=False), [15, 25, 35, 45]),
        (ops.SampleFrames(2, 3, clips=3), [10, 13, 28, 31, 46, 49]),
        (ops.SampleFrames(2, fps=5, clips=2), [10, 15, 44, 49]),
        (ops.SampleFrames(2, uniform=True, clips=2), [15, 35, 25, 45]),
        (ops.SampleFrames(2, clips=1), [29, 30]),
    ]:
        assert picked(source, whole, op).tolist() == [numbers], op
    thinned = ops.SampleFrames(20, 2), ops.SampleFrames(3, fps=6.25, clips=2)
    assert picked(source, whole, *thinned)[0, :3].tolist() in ([10, 14, 18], [11, 15, 19])
    numbers = picked(source.repeat(60), whole, ops.SampleFrames(8, uniform=True))
    assert ((numbers - 10) // 5 == np.arange(8)).all() and len(np.unique(numbers)) == 40


def test_parts_are_equal_in_time_and_a_short_clip_repeats(tmp_path):
    source = video_folder(tmp_path, [data := clip(6, times=[0, 1, 2, 3, 4, 19])])
    assert picked(source, seen(data), ops.SampleFrames(2, uniform=True, random=False)).tolist() == [
        [4, 4]
    ]
    frames = seen(clip(2))
    arrays = dataset(tmp_path, [{"video": frames}]).declare({"video": "video"})
    assert picked(arrays, frames, ops.SampleFrames(4, uniform=True)).tolist() == [[0, 0, 1, 1]]
    assert "only a file has" in make(arrays, [ops.SampleFrames(4, fps=5)])[1][0]
    with pytest.raises(fl.SpecError, match="only one of stride, fps and uniform"):
        ops.SampleFrames(4, 2, fps=5)


def test_clips_at_two_rates_get_the_same_times(tmp_path):
    fast, slow = clip(50, rate=50), clip(25)
    source = dataset(tmp_path, [{"a": fast, "b": slow}] * 6).declare({"a": "video", "b": "video"})
    made = sound(source, [ops.SampleFrames(4, fps=10)])
    for one, other in zip(made["a"], made["b"], strict=True):
        assert [n // 2 for n in numbers_of(one, seen(fast))] == numbers_of(other, seen(slow))


@pytest.mark.parametrize("longest", [0, 10**6])
@pytest.mark.parametrize("delay", [0, 0.4, -0.4])
def test_the_sound_is_that_of_the_frames(tmp_path, monkeypatch, delay, longest):
    monkeypatch.setattr(recording_files, "LONGEST_READ", longest)
    data, spans = film(75, delay), [(0.2, 1), (1.8, 1.2)]
    whole, samples = seen(data), np.pad(played(data), 8000)[round(8000 * (1 - delay)) :]
    manifest(tmp_path, data, spans, "video")
    columns = {"video": "video", "audio": "video", "offset": "offset", "duration": "duration"}
    table = fl.sources.Table(tmp_path / "spans.json", columns)
    source = table.spans("video", "offset", duration="duration")
    for ours, (start, duration) in zip(sound(source)["audio"], spans, strict=True):
        np.testing.assert_array_equal(
            ours, samples[round(8000 * start) :][: round(8000 * duration)]
        )
    uncut = fl.sources.Table(tmp_path / "spans.json", columns, whole_files=True)
    for each in source, uncut.declare({"video": "video", "audio": "audio"}):
        made = sound(
            each.repeat(5), [ops.SampleFrames(5, fps=12.5), ops.AudioCrop(0.3, follows="video")]
        )
        for frames, ours in zip(made["video"], made["audio"], strict=True):
            np.testing.assert_array_equal(
                ours, samples[320 * numbers_of(frames, whole)[0] :][:2400]
            )
    views = ops.Views({"late": [ops.SampleFrames(1, random=False)]})
    ours = sound(source, [views, ops.AudioCrop(0.1, follows="late")])["audio"][0]
    np.testing.assert_array_equal(ours, samples[320 * 17 :][:800])
    with pytest.raises(fl.SpecError, match="only one clip"):
        make(source, [ops.SampleFrames(5, clips=2), ops.AudioCrop(0.3, follows="video")])
