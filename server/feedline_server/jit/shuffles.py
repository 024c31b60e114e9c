"""Emits shuffles of LLVM's portable vectors."""

from __future__ import annotations

from typing import Any

from llvmlite import ir


def shuffled(builder: Any, first: Any, second: Any, indices: Any) -> Any:
    mask = list(indices)
    return builder.shuffle_vector(
        first, second, ir.Constant(ir.VectorType(ir.IntType(32), len(mask)), mask)
    )


def fours_transposed(builder: Any, four: list[Any]) -> list[Any]:
    """Four vectors hold squares of four side by side. No lane leaves its square."""
    count = four[0].type.count

    def masks(pattern: list[int]) -> list[list[int]]:
        firsts = range(0, count, 4)
        return [[first + half + n for first in firsts for n in pattern] for half in (0, 2)]

    woven, paired = masks([0, count, 1, count + 1]), masks([0, 1, count, count + 1])
    pairs = [[shuffled(builder, four[n], four[n + 1], mask) for n in (0, 2)] for mask in woven]
    return [shuffled(builder, upper, lower, mask) for upper, lower in pairs for mask in paired]
