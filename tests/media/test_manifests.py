"""Under `spans`, a key that a manifest's rows lack loses no sample and is given no value."""

import json

import numpy as np
import pytest

import feedline as fl
from direct import compiled_of, make, sound
from feedline_server.system.context import Context
from recordings import noise, recording
from support import write_files

ROW = {"audio_filepath": "a.wav", "offset": 1, "duration": 1, "text": "a"}


def table(folder, *files, **options):
    texts = {f"{n}.json": "\n".join(map(json.dumps, rows)).encode() for n, rows in enumerate(files)}
    write_files(folder, texts | {"a.wav": recording(noise(0, 24000), 8000, "WAV")})
    return fl.sources.Table([folder / name for name in texts], **options)


def cut(source):
    return source.spans("audio_filepath", "offset", duration="duration")


def lengths(source):
    return list(map(len, sound(source)["audio_filepath"]))


@pytest.mark.parametrize("is_split", [False, True])
def test_keys_that_rows_lack_are_left_out(tmp_path, is_split):
    rows = [ROW | {"rttm_filepath": None}, ROW | {"lang": "en"}]
    files = [[each] for each in rows] if is_split else [rows]
    source = cut(table(tmp_path, *files))
    assert set(sound(source)) >= set(ROW) and not {"lang", "rttm_filepath"} & set(sound(source))
    (warning,) = compiled_of(source).reader.info.warnings
    assert "'lang'" in warning and "fill_null=" in warning and "rttm" not in warning
    filled = sound(cut(table(tmp_path, *files, fill_null={"lang": "?"})))
    assert [each.tobytes() for each in filled["lang"]] == [b"?", b"en"]


def test_nulls_are_bad_without_spans_or_in_a_key_that_is_asked_for(tmp_path):
    files = [ROW], [ROW | {"lang": "en"}]
    source = table(tmp_path, [*files[0], *files[1]], whole_files=True)
    for each in source, cut(source).declare({"lang": "text"}):
        assert list(make(each)[1]) == [0]
    with pytest.raises(fl.DataError, match="has no column 'lang'"):
        make(table(tmp_path, *files, whole_files=True))


def test_a_missing_transcript_is_refused(tmp_path):
    rows = [ROW, ROW | {"text": None}]
    with pytest.raises(fl.DataError, match=r"have 'text'.*fill_null=.*columns="):
        make(cut(table(tmp_path, rows)))
    assert list(make(cut(table(tmp_path, rows, columns=list(ROW))))[1]) == [1]


def test_a_null_duration_reaches_to_the_end(tmp_path):
    endless = ROW | {"duration": None}
    assert lengths(cut(table(tmp_path / "a", [endless]))) == [16000]
    source = cut(table(tmp_path / "b", [ROW, endless]))
    assert lengths(source) == [8000, 16000]
    np.testing.assert_array_equal(sound(source)["duration"], [1, np.nan])
    measured = compiled_of(source).measures.lengths_of("audio_filepath", Context())
    assert measured.delivered(np.arange(2)).tolist() == [1e6, 2e6]
    rows = [endless, endless | {"audio_filepath": "gone.wav"}, ROW | {"duration": float("nan")}]
    assert list(make(cut(table(tmp_path / "c", rows)))[1]) == [1, 2]


def test_a_column_may_mix_seconds_with_minutes_and_seconds(tmp_path):
    starts = [0.5, 1, 1.5, "0:02.5"]
    in_json = table(tmp_path, [ROW | {"offset": each} for each in starts])
    lines = "audio_filepath,offset\n" + "".join(f"a.wav,{each}\n" for each in starts)
    write_files(tmp_path, {"a.csv": lines.encode(), "b.csv": f"{lines[:-7]}soon\n".encode()})
    for source in in_json, fl.sources.Table(tmp_path / "a.csv"):
        assert lengths(source.spans("audio_filepath", "offset")) == [20000, 16000, 12000, 4000]
        with pytest.raises(fl.DataError, match="call `spans`"):
            make(source)
    with pytest.raises(fl.DataError, match="'soon' is not a number"):
        make(fl.sources.Table(tmp_path / "b.csv").spans("audio_filepath", "offset"))
