"""Each framework on two real ranks, with 65 samples. The programs are in rank_programs/."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from programs import free_ports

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

    def start(name, phase, port, rank):
        variables = {"FEEDLINE_ADDRESS": server.address, "OMP_NUM_THREADS": "1"}
        if name == "jax":
            variables |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
        else:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            variables |= {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": "0"}
            for prefix in ("", "LOCAL_"):
                variables |= {f"{prefix}RANK": str(rank), f"{prefix}WORLD_SIZE": "2"}
        program = Path(__file__).parent / "rank_programs" / f"with_{name}.py"
        words = [sys.executable, program, tmp_path, phase, f"127.0.0.1:{port}", str(rank)]
        with open(tmp_path / f"{phase}.{rank}.log", "w") as log:
            return subprocess.Popen(words, env=os.environ | variables, stdout=log, stderr=log)

    def both_phases(name):
        for phase, status in [("first", -9), ("second", 0)]:
            (port,) = free_ports(1)
            ranks = [start(name, phase, port, rank) for rank in range(2)]
            try:
                log = tmp_path / f"{phase}.0.log"
                assert ranks[0].wait(200) == status, log.read_text()[-5000:]
                ranks[1].wait(60)
            finally:
                for each in ranks:
                    each.kill()
        return [
            {f.name.split(".")[0]: json.loads(f.read_text()) for f in tmp_path.glob(f"*.{n}.json")}
            for n in range(2)
        ]

    return both_phases


def test_lightning(run):
    for rank, seen in enumerate(run("lightning")):
        assert seen["resumed"] == seen["resumed_at_an_end"] == seen["unbroken"]
        assert seen["resumed_after_a_stop"] == seen["unbroken"]
        assert seen["fabrics"][0] == seen["fabrics"][1]
        assert seen["limited_resumed"] == seen["limited"] != seen["unbroken"]
        means = [value for each in seen["validated"] + seen["tested"] for value in each.values()]
        assert [seen["fitted"], seen["budgeted"], *means] == pytest.approx([32] * 5)
        assert seen["predicted"] == seen["hooked"] == seen["indices"]
        assert [n for batch in seen["predicted"] for n in batch] == ALL[rank::2]


def test_accelerate_and_distributed_checkpoints(run):
    ranks = run("accelerate")
    assert sorted(n for seen in ranks for batch in seen["budgeted"] for n in batch) == ALL
    for seen in ranks:
        assert len(seen["budgeted"]) == seen["steps"] == ranks[0]["steps"]
        assert [seen[f"gathered{n}"] for n in (65, 64, 59, 3)] == [ALL[:n] for n in (65, 64, 59, 3)]
        assert (seen["skipped"], seen["split"]) == (ALL[48:], [4] * 9)
        assert seen["unbroken_rates"] == seen["torchs_rates"]
        assert seen["resumed"] == seen["skipping"] == seen["unbroken"]
        assert seen["rest_again"] == seen["rest"] and len(seen["rest"]) == 4


def test_transformers(run):
    for seen in run("transformers"):
        assert seen["resumed"] == seen["resumed_at_an_end"] == seen["unbroken"]
        assert seen["budgeted_resumed"] == seen["budgeted"] != seen["unbroken"]
        assert seen["labels"] == [row["label"] for row in ROWS]
        assert (seen["metrics"]["eval_count"], seen["single"]) == (65, [1] * 33)
        assert seen["metrics"]["eval_loss"] == pytest.approx(seen["loss"], 1e-5)


def test_jax(run):
    one, other = run("jax")
    assert sorted(one["own"] + other["own"]) == ALL
    assert one["resumed"] == one["unbroken"] == other["resumed"]
    for name, size in [("rows", 16), ("shared", 8)]:
        assert one[name] == other[name] and {len(each["ids"]) for each in one[name]} == {size}
        rows = [row for each in one[name] for row in zip(*each.values(), strict=True)]
        padded = [(n, True, (ROWS[n]["tokens"] + [0] * 9)[:9]) for n in ALL]
        assert sorted(row for row in rows if row[1]) == padded
