import io
import socket

import av
import numpy as np
import pytest

import feedline as fl
from direct import dataset, images_of, make, sound, source_of
from feedline_server.codecs import clips
from recordings import B_FRAMES, CLIPS, clip, noise, numbers_of, recording, seen, video_folder
from support import encode, picture, shared, tar_file, write_files

ops = fl.ops


def check_sampling(source, whole, count, stride):
    """Gives where the samples began."""
    made = sound(source.repeat(12), [ops.SampleFrames(count, stride)])["video"]
    numbers = np.array([numbers_of(frames, whole) for frames in made])
    assert numbers.shape == (12, count) and (np.diff(numbers) == stride).all()
    return set(numbers[:, 0])


@pytest.mark.parametrize("name", CLIPS)
@pytest.mark.slow
def test_sampled_frames_are_those_of_decoding_from_the_start(tmp_path, name, monkeypatch):
    options, seeks = CLIPS[name]
    source = video_folder(tmp_path, [data := clip(60, **options)])
    np.testing.assert_array_equal(sound(source)["video"][0], whole := seen(data))
    assert len(check_sampling(source, whole, 4, 3)) > 6 and check_sampling(source, whole, 2, 41)
    if seeks:
        monkeypatch.setattr(clips, "_by_count", lambda *_: ())
        found = clips.Header(*(index := clips.index(data))["header"].tolist())
        for number, frame in enumerate(whole):
            seek = clips.seek_for(index, len(data), np.array([number]))
            made = clips.decode(data, found, [number], (0, 0, 64, 48), seek)
            assert (made["frames"] == frame).all()


def test_a_real_clip(tmp_path):
    data = shared("video/big_buck_bunny_small.mp4").read_bytes()
    made = sound(video_folder(tmp_path, [data]), [ops.SampleFrames(16, 4, random=False)])["video"]
    np.testing.assert_array_equal(made[0], seen(data)[35:96:4])


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    data = clip(5)
    assert b"VideoHandler" in data
    source = video_folder(tmp_path, [data.replace(b"VideoHandler", b"Vid\xe9oHandler")])
    np.testing.assert_array_equal(sound(source)["video"][0], seen(data))


def test_a_short_clip_repeats_its_last_frame(tmp_path):
    source = video_folder(tmp_path, [data := clip(5)])
    (made,) = sound(source, [ops.SampleFrames(5, 2)])["video"]
    assert numbers_of(made, seen(data)) == [0, 2, 4, 4, 4]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_clip_is_upright_as_its_tag_says(tmp_path, degrees, mirrored):
    source = video_folder(tmp_path, [data := clip(3, turn=(degrees, mirrored))])
    upright = np.rot90(seen(data), degrees // 90, (1, 2))[:, :, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(sound(source)["video"][0], upright)
    part = sound(source, [ops.Crop(3, 5, 20, 10)])["video"][0]
    np.testing.assert_array_equal(part, upright[:, 5:15, 3:23])
    np.testing.assert_array_equal(sound(source, exif=False)["video"][0], seen(data))


@pytest.mark.parametrize(
    "steps",
    [
        [ops.RandomResizedCrop(20), ops.RandomFlip(), ops.Normalize(0.5, 0.2)],
        [ops.RandAugment(4), ops.ColorJitter(0.4, 0.4, 0.4, 0.2), ops.GaussianBlur(3)],
        [
            ops.RandomCrop(30, 9),
            ops.Normalize(0.5, 0.2, "float16", "HWC"),
            ops.RandomErasing(1, value="random"),
        ],
        [ops.RandomChoice([ops.Resize(9), ops.RandomRotation(40, expand=True)])],
    ],
)
def test_each_frame_gets_what_an_image_in_its_place_would(tmp_path, steps):
    files = [clip(3, 40 + 2 * n, 30, seed=n) for n in range(6)]
    source = video_folder(tmp_path / "files", files)
    decoded = dataset(tmp_path, [{"video": seen(data)} for data in files]).declare(
        {"video": "video"}
    )
    made = [sound(each, steps)["video"] for each in (source, decoded)]
    made.append(sound(source, [*steps, ops.SampleFrames(3)])["video"])
    for number in range(3):
        stills = source_of(tmp_path / f"{number}", [encode(seen(d)[number], "PNG") for d in files])
        for row, image in enumerate(images_of(stills, steps)):
            assert all(np.array_equal(each[row][number], image) for each in made)


def test_views_take_frames_of_their_own(tmp_path):
    source = video_folder(tmp_path, [data := clip(20)])
    views = {"slow": [ops.SampleFrames(2, 8, False)], "fast": [ops.SampleFrames(4, 1, False)]}
    thinned = ops.Views({"slow": [ops.SampleFrames(2, 3)], "fast": []})
    both = sound(source, [ops.SampleFrames(4), thinned])
    np.testing.assert_array_equal(both["slow"][0], both["fast"][0][::3])
    made = sound(source, [ops.Views(views), ops.CenterCrop((48, 64))])
    assert made["fast"].shape == (1, 4, 48, 64, 3)
    assert [numbers_of(made[name][0], seen(data)) for name in views] == [[5, 13], [8, 9, 10, 11]]


def counters(tmp_path, **lengths):
    """Each frame is filled with its own number."""
    frame = np.ones((4, 4, 3), np.uint8)
    sample = {name: np.stack([n * frame for n in range(count)]) for name, count in lengths.items()}
    return dataset(tmp_path, [sample] * 30).declare(dict.fromkeys(lengths, "video"))


@pytest.mark.parametrize("between", [[], [ops.Map("users_code:same", fields=["flow"])]])
@pytest.mark.parametrize("random", [True, False])
def test_clips_of_unequal_lengths_stay_aligned(tmp_path, random, between):
    steps = [ops.SampleFrames(9, 1, random), *between, ops.SampleFrames(3, 2, random)]
    made = sound(counters(tmp_path, rgb=41, flow=38), steps)
    np.testing.assert_array_equal(made["rgb"], made["flow"])
    numbers = made["rgb"][:, :, 0, 0, 0]
    assert (np.diff(numbers) == 2).all()
    assert len(np.unique(numbers)) > 20 if random else (numbers == [16, 18, 20]).all()


def test_clips_of_very_unequal_lengths_are_refused_unless_an_argument_settles_it(tmp_path):
    source = counters(tmp_path, rgb=40, depth=20)
    for steps in [ops.SampleFrames(4)], [ops.Views({"slow": [ops.SampleFrames(4)]})]:
        with pytest.raises(fl.SpecError, match=r"40 frames of 'rgb' and 20 .* shortest=True"):
            make(source, steps)
    made = sound(source, [ops.SampleFrames(4, shortest=True)])
    np.testing.assert_array_equal(made["rgb"], made["depth"])
    made = sound(source, [ops.SampleFrames(4, fields="rgb"), ops.SampleFrames(2, fields="depth")])
    assert made["rgb"].max() > 30 and len(made["depth"][0]) == 2


def test_a_large_batch_is_made_in_groups_and_a_bad_clip_leaves_the_rest(tmp_path, monkeypatch):
    files = [clip(4, seed=n) for n in range(7)]
    monkeypatch.setattr("feedline_server.types.video._BYTES_AT_ONCE", 70_000)
    for steps in [], [ops.SampleFrames(4), ops.CenterCrop((48, 64))]:
        made, failures = make(video_folder(tmp_path, [*files[:3], b"", *files[3:]]), steps)
        np.testing.assert_array_equal(list(made["video"]), [*map(seen, files)])
        assert list(failures) == [3]


def test_tars_and_tables_hold_clips(tmp_path):
    write_files(tmp_path, named := {"0.mp4": (data := clip(4))} | {"a.csv": b"path\n0.mp4\n"})
    tar = fl.sources.WebDataset(
        tar_file(tmp_path / "a.tar", {"0.mp4": named["0.mp4"]}), {"video": "mp4"}
    )
    table = fl.sources.Table(tmp_path / "a.csv", {"video": "path"}).declare({"video": "video"})
    for source in tar, table, fl.sources.Concat([tar, table]).declare({"video": "video"}):
        np.testing.assert_array_equal(sound(source, [ops.SampleFrames(4)])["video"][0], seen(data))
    assert sound(tar)["video"][0].tobytes() == data


def test_a_bad_file_is_named_whichever_frames_are_taken(tmp_path):
    whole = [clip(60, **options) for options, _ in CLIPS.values()]
    cases = {each[: len(each) * 8 // 10 + 1]: "cut off" for each in whole} | {
        b"": "empty",
        b"<html>Not found</html>": "not video",
        encode(picture(0)): "an image, not video",
        recording(noise(0, 999)): "has audio and no video",
        clip(2, times=[0, 25 * 90_000], form="matroska"): "the limit is 86400",
    }
    _, failures = make(video_folder(tmp_path, cases), [ops.SampleFrames(1)])
    assert [n for n, words in enumerate(cases.values()) if words not in failures.get(n, "")] == []


def test_a_frame_over_the_limit_is_refused_from_its_header(tmp_path):
    data = bytearray(clip(1, codec="mjpeg", form="avi", pix_fmt="yuvj420p"))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = (12_000).to_bytes(2, "big") * 2
    assert list(make(video_folder(tmp_path, [data]))[1]) == [0]


def test_a_playlist_opens_no_file_and_no_address(tmp_path):
    write_files(tmp_path, {"secret.ts": (data := clip(3, form="mpegts"))})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        places = tmp_path / "secret.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"
        forms = (
            "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
            "ffconcat version 1.0\nfile '{}'\n",
        )
        lists = [form.format(place).encode() for form in forms for place in places]
        with av.open(
            io.BytesIO(lists[2]), options={"safe": "0", "protocol_whitelist": "file"}
        ) as own:
            assert len(list(own.decode(video=0))) == len(seen(data))
        _, failures = make(video_folder(tmp_path / "set", lists))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert len(failures) == 4 and all("not video" in each for each in failures.values())


def copied(data, retime):
    """The same packets in an MP4. `retime` gives the times of display and of decoding."""
    with av.open(io.BytesIO(data)) as old, av.open(stream := io.BytesIO(), "w", "mp4") as new:
        own = new.add_stream_from_template(old.streams.video[0])
        for number, packet in enumerate(each for each in old.demux(video=0) if each.size):
            (packet.pts, packet.dts), packet.stream = retime(number, packet), own
            new.mux(packet)
    return stream.getvalue()


def test_times_that_do_not_show_the_order_are_not_trusted(tmp_path):
    def squeezed(number, packet):
        return (packet.pts, packet.dts) if number < 48 else (48 * 512 + number,) * 2

    data = clip(60, **B_FRAMES)
    late, early = (clip(9, seed=n, form="mpegts", times=range(n, n + 9)) for n in (500, 0))
    files = [copied(data, lambda n, _: (512 * n,) * 2), copied(data, squeezed), late + early]
    for number, data in enumerate(files):
        source = video_folder(tmp_path / f"{number}", [data])
        np.testing.assert_array_equal(sound(source)["video"][0], seen(data))
        assert check_sampling(source, seen(data), 3, 5)
