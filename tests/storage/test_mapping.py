from pathlib import Path

import numpy as np

import feedline as fl
from direct import reader_of
from feedline_server.storage import index


def test_more_files_open_than_the_kernel_allows_mappings(tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_INDEX_DIR", str(indexes := tmp_path / "indexes"))
    monkeypatch.setattr(index, "_mappings", type(index._mappings)())
    monkeypatch.setattr(index, "_most_mappings", lambda: 8)
    for number in range(12):  # The index of each is large enough to be mapped.
        np.tile(np.uint16([number, 700, 800, 99]), 9000).tofile(tmp_path / f"{number:02}.bin")
    reader = reader_of(fl.sources.TokenFile(tmp_path / "*.bin", eos=99))
    assert Path("/proc/self/maps").read_text().count(str(indexes)) == 4
    tokens = reader.read(np.arange(12) * 9000).columns["tokens"]
    assert [each.tolist() for each in tokens] == [[n, 700, 800, 99] for n in range(12)]
