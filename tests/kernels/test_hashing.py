import numpy as np

from feedline_server.jit.hashing import keys_of


def test_keys_keep_the_bytes_that_stored_fingerprints_depend_on():
    parts = [np.arange(size).astype(np.uint8) for size in (3, 0, 5000)]
    addresses = np.array([each.ctypes.data if len(each) else 0 for each in parts])
    keys = keys_of(addresses, np.array([3, 0, 5000]), np.array([0, 1, 1 << 40]))
    assert [each.hex() for each in keys] == [
        "bb9c1c16fc99425fcf175a94575fb5e3",
        "7e498d4624c30160d8984701d306aa99",
        "7a8c2ac8a2bc741b22289c912415687a",
    ]
    assert keys_of(addresses[1:2], np.zeros(1, np.int64), np.ones(1, np.int64)) == keys[1:2]
    assert keys_of(*np.empty((3, 0), np.int64)) == []
