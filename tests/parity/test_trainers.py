"""Each trainer on real ranks, beside its own loader. The programs are in rank_programs/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from support import free_ports

pytestmark = pytest.mark.slow
ROWS = [
    {"x": [n % 3 - 1.0, n / 64], "label": n * n % 7 % 3, "tokens": [n + 1] * (1 + n % 7)}
    for n in range(65)
]
ALL = list(range(65))


@pytest.fixture
def run(tmp_path, server):
    """Runs a program until it kills itself, and then again. Gives what each rank reported."""
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    schema = pa.schema({"x": pa.list_(pa.float32(), 2), "label": pa.int64()})
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS, schema), tmp_path / "rows.parquet")

    def start(name, phase, port, rank, count):
        variables = {"FEEDLINE_ADDRESS": server.address, "OMP_NUM_THREADS": "1"}
        variables |= {"KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path)}
        if name == "jax":
            variables |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
        else:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            variables |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
            for prefix in ("", "LOCAL_"):
                variables |= {f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": str(count)}
        program = Path(__file__).parent / "rank_programs" / f"with_{name}.py"
        words = [sys.executable, program, tmp_path, phase, f"127.0.0.1:{port}", str(rank)]
        with open(tmp_path / f"{phase}.{rank}.log", "w") as log:
            return subprocess.Popen(words, env=os.environ | variables, stdout=log, stderr=log)

    def in_phases(name, phases=("first", "second", "alone")):
        for phase in phases:
            (port,), count = free_ports(1), 1 if phase == "alone" else 2
            ranks = [start(name, phase, port, rank, count) for rank in range(count)]
            try:
                status = ranks[0].wait(200)
                logs = [each.read_text()[-4000:] for each in tmp_path.glob(f"{phase}.*.log")]
                assert status == (-9 if phase == "first" else 0), "\n".join(logs)
                ranks[-1].wait(60)
            finally:
                for each in ranks:
                    each.kill()
        return [
            {f.name.split(".")[0]: json.loads(f.read_text()) for f in tmp_path.glob(f"*.{n}.json")}
            for n in range(2)
        ]

    return in_phases


def assert_parity(ranks, name="parity"):
    """On two ranks and on one. Each report has what Feedline gave, and then the usual stack."""

    def numbers(value):
        if isinstance(value, dict | list):
            parts = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
            return [number for part in parts for number in numbers(part)]
        return [value]

    for ours, theirs in [ranks[0][f"{name}_alone"], *(each[f"{name}_first"] for each in ranks)]:
        np.testing.assert_allclose(numbers(ours), numbers(theirs), 1e-3, 1e-6)


def trained_before(ranks):
    return [n for each in ranks for n in each["before"]]


def test_torch(run):
    assert_parity(ranks := run("torch", ["first", "alone"]))
    assert sorted(trained_before(ranks) + ranks[0]["after"]) == ranks[0]["validated"] == ALL
    for found, harmless, later in (each["errors"] for each in ranks):
        for cause in ("seed", "global_batch_size", "pipeline", "data"):
            assert f"differ in {cause}" in (found.pop(cause) or ""), cause
        assert all("has gone on from" in (each or "") for each in found.values()), found
        assert harmless == [None] * 7 and "differ in seed" in later
    assert ranks[0]["untroubled"] == [None] * 14
    for number, (words, error) in enumerate(ranks[0]["drawn"]):
        assert words in (error or ""), number


def test_keras(run):
    assert_parity(ranks := run("keras", ["first", "alone"]))
    np.testing.assert_allclose(*ranks[0]["predicted"], 1e-5)
    assert ranks[0]["epoch"] == 2


def test_lightning_and_fabric(run):
    assert_parity(ranks := run("lightning"))
    assert_parity(ranks, "fabric")
    for size in (3, 30):
        assert sorted(trained_before(ranks) + ranks[0][f"after{size}"]) == ALL
    assert sorted(ranks[0]["failed"]) == ALL
    assert [*map(sorted, unbroken := ranks[0]["stops"]["unbroken"])] == [ALL] * 3
    assert not [name for name, epochs in ranks[0]["stops"].items() if epochs != unbroken]
    assert ranks[0]["tensor_parallel"] == ranks[1]["tensor_parallel"]
    assert [*map(sorted, ranks[0]["tensor_parallel"])] == [ALL, ALL]
    for rank, seen in enumerate(ranks):
        assert seen["resumed"] == seen["resumed_at_an_end"] == seen["unbroken"]
        assert seen["resumed_after_a_stop"] == seen["unbroken"]
        shared, own, whole = seen["sampled"]
        assert (shared, own) == (whole[rank::2], whole)
        assert seen["fabrics"][0] == seen["fabrics"][1]
        assert seen["limited_resumed"] == seen["limited"] != seen["unbroken"]
        means = [value for each in seen["validated"] + seen["tested"] for value in each.values()]
        assert [seen["fitted"], seen["budgeted"], *means] == pytest.approx([32] * 5)
        assert seen["predicted"] == seen["hooked"] == seen["indices"]
        assert [n for batch in seen["predicted"] for n in batch] == ALL[rank::2]


def test_accelerate_and_distributed_checkpoints(run):
    assert_parity(ranks := run("accelerate"))
    assert sorted(ranks[0]["before"] + ranks[0]["after"]) == ALL
    assert sorted(n for seen in ranks for batch in seen["budgeted"] for n in batch) == ALL
    for seen in ranks:
        assert all(ours == theirs for ours, theirs in seen["parallel"])
        assert [len(ours) for ours, _ in seen["parallel"]] == [8, 8, 8, 4]
        assert (seen["unprepared"], seen["prepared"], seen["prepared_steps"]) == (ALL, ALL, 5)
        assert len(seen["budgeted"]) == seen["steps"] == ranks[0]["steps"]
        assert [seen[f"gathered{n}"] for n in (65, 64, 59, 3)] == [ALL[:n] for n in (65, 64, 59, 3)]
        assert (seen["skipped"], seen["split"]) == (ALL[48:], [4] * 9)
        assert seen["sampled"][0] == seen["sampled"][1] and seen["listed"] == [5, 1, 1, 2, 9, 8]
        assert seen["unbroken_rates"] == seen["torchs_rates"]
        assert seen["resumed"] == seen["skipping"] == seen["unbroken"]
        assert seen["rest_again"] == seen["rest"] and len(seen["rest"]) == 4


def test_transformers(run):
    assert_parity(ranks := run("transformers"))
    assert_parity(ranks, "packed")
    np.testing.assert_allclose(*ranks[0]["packed_gpt2"], 1e-3)
    for size in (3, 30, 4, 8):
        trained = trained_before(ranks) + ranks[0][f"after{size}"]
        assert sorted(trained[:65]) == sorted(trained[65:]) == ALL
    for seen in ranks:
        assert seen["resumed"] == seen["resumed_at_an_end"] == seen["unbroken"]
        assert seen["budgeted_resumed"] == seen["budgeted"] != seen["unbroken"]
        assert seen["labels"] == [row["label"] for row in ROWS]
        assert (seen["metrics"]["eval_count"], seen["single"]) == (65, [1] * 33)
        assert seen["metrics"]["eval_loss"] == pytest.approx(seen["loss"], 1e-5)


def test_jax(run):
    assert_parity(ranks := run("jax"))
    one, other = ranks
    assert sorted(trained_before(ranks) + one["after"]) == ALL
    assert sorted(one["own"] + other["own"]) == ALL
    assert one["resumed"] == one["unbroken"] == other["resumed"]
    for name, size in [("rows", 16), ("shared", 8)]:
        assert one[name] == other[name] and {len(each["ids"]) for each in one[name]} == {size}
        rows = [row for each in one[name] for row in zip(*each.values(), strict=True)]
        padded = [(n, True, (ROWS[n]["tokens"] + [0] * 9)[:9]) for n in ALL]
        assert sorted(row for row in rows if row[1]) == padded
