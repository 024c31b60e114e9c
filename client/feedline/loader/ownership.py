"""Which shards a rank consumes at each place, and the fence that lets that change safely.

No I/O and no locks: `Membership` adds those, and the simulation drives this class as it is.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from feedline.errors import JobError
from feedline.v1 import coordinator_pb2 as pb

# An epoch and a position.
Point = tuple[int, int]


class Ownership:
    def __init__(self, rank: int, world_size: int, num_shards: int, replicas: int = 1) -> None:
        """`world_size` counts the groups of replicas. Moves name a group by its first rank."""
        self._rank = rank - rank % replicas
        self.generation = 0
        self.moves: list[pb.Move] = []
        self.fence: pb.Fence | None = None
        # self._shards[i + 1] holds from self._starts[i] on.
        self._starts: list[Point] = []
        self._shards = [tuple(range(rank // replicas, num_shards, world_size))]
        self._delivered: Point | None = None
        # The epoch, position and number of a step above all that were ever delivered.
        self._above = (0, 0, 0)

    def shards_at(self, point: Point) -> tuple[int, ...]:
        """The rank's shards for the step that begins at `point`."""
        return self._shards[bisect.bisect_right(self._starts, point)]

    def is_fenced(self, point: Point) -> bool:
        fence = self.fence
        return fence is not None and point >= (fence.place.epoch, fence.place.position)

    def deliver(self, point: Point, following: tuple[int, int, int]) -> None:
        """Records that the step at `point` was handed out, and where the next one begins."""
        self._delivered = max(self._delivered or point, point)
        self._above = max(self._above, following)

    def apply(self, view: pb.RankView, cursor: pb.Place) -> None:
        """Takes in the moves, and then takes, keeps or ends the fence."""
        self._extend(view.moves)
        self.generation = view.generation
        if not view.HasField("fence"):
            self.fence = None
        elif self.fence is None or self.fence.id != view.fence.id:
            epoch, position, step = max(self._above, (cursor.epoch, cursor.position, cursor.step))
            place = pb.Place(epoch=epoch, position=position, step=step)
            self.fence = pb.Fence(id=view.fence.id, ranks=view.fence.ranks, place=place)

    def _extend(self, moves: Sequence[pb.Move]) -> None:
        if moves[: len(self.moves)] != self.moves:
            raise JobError("the coordinator's moves are not this rank's; restart all the ranks")
        for move in moves[len(self.moves) :]:
            kept = {shard for shard in self._shards[-1] if shard not in move.ranks}
            gained = {shard for shard, rank in move.ranks.items() if rank == self._rank}
            shards = tuple(sorted(kept | gained))
            start = (move.start.epoch, move.start.position)
            if shards != self._shards[-1] and self._delivered and start <= self._delivered:
                raise JobError(
                    f"rank {self._rank} has passed a move at epoch {start[0]}, step "
                    f"{move.start.step}, which the coordinator had lost; "
                    "restart all the ranks from a checkpoint"
                )
            self._starts.append(start)
            self._shards.append(shards)
            self.moves.append(move)
