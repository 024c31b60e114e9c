"""The JAX loader in one process. JAX is imported in a child, as its threads break forking."""

import json

import pytest

from support import run_python

PROGRAM = """
import json, os, sys, warnings
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
import feedline as fl
from feedline.jax import DataLoader

rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows", None))
pipeline = fl.Pipeline(fl.sources.Table(sys.argv[1]))

def outcome(size=4, **options):
    try:
        batches = DataLoader(pipeline, size, shuffle=False, address=sys.argv[2], **options)
        return [{k: [v.tolist(), len(v.devices())] for k, v in b.items()} for b in batches]
    except fl.SpecError as error:
        return str(error)

fields = ["tokens", "tokens_lengths", "valid"]
print(json.dumps([
    outcome(fields=fields, pad_to={"tokens": 3}, padded={"tokens": -1}, out_sharding=rows),
    outcome(),
    outcome(pad_to={"tokens": 1}),
    outcome(pad_to={"tokens": 3}),
    outcome(3, fields=["valid"], out_sharding=rows),
    outcome(sharding=rows),
]))
"""


@pytest.mark.slow
def test_shapes_are_static_and_nothing_is_cut(tmp_path, server):
    rows = [
        {"tokens": [1, 2], "hash": 2**40},
        {"tokens": [3], "hash": 0},
        {"tokens": [], "hash": 1},
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (batch,), *errors = json.loads(run_python(PROGRAM, path, server.address).stdout)
    assert batch == {
        "tokens": [[[1, 2, -1], [3, -1, -1], [-1, -1, -1], [1, 2, -1]], 4],
        "tokens_lengths": [[2, 1, 0, 2], 4],
        "valid": [[True, True, True, False], 4],
    }
    causes = [
        "is ragged",
        "needs the shape (2,)",
        "cut to 32 bits",
        "does not fit",
        "out_sharding=",
    ]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors


SAMPLED = """
import json, sys
import feedline as fl
from feedline.jax import DataLoader

for given in {"batch_size": 3, "sampler": [4, 0, 4, 2]}, {"batch_sampler": [[1, 3], [0]]}:
    source = fl.sources.Table(sys.argv[1])
    with DataLoader(source, fields=["n", "valid"], address=sys.argv[2], **given) as loader:
        print(json.dumps([[b["n"][b["valid"]].tolist(), len(b["n"])] for b in loader]))
"""


@pytest.mark.slow
def test_a_samplers_last_batch_is_padded_and_a_batch_samplers_are_its_own(tmp_path, server):
    (path := tmp_path / "a.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(5)))
    printed = run_python(SAMPLED, path, server.address).stdout.splitlines()
    assert list(map(json.loads, printed)) == [[[[4, 0, 4], 3], [[2], 3]], [[[1, 3], 2], [[0], 1]]]
