"""Compiles the kernels, or loads them if that was done before. An image's build runs this file."""

from __future__ import annotations

import numpy as np

from feedline.v1.worker_pb2 import Order
from feedline_server.backends.choose import choose_backend
from feedline_server.backends.cpu.touch import touch_image
from feedline_server.backends.jpeg.marks import marks_of
from feedline_server.backends.jpeg.splice import cut
from feedline_server.geometry.boxes import Boxes
from feedline_server.plan.order import ids_at


def warm_up() -> None:
    """All that the backend's probe does not."""
    ids_at(Order(shuffle=True), 0, 2, np.arange(2))
    no_boxes, sizes = Boxes(np.empty(0), np.zeros(1, np.int64)), np.ones((1, 2), np.int64)
    no_boxes.draw_crops(sizes, np.zeros(1, np.uint64), np.ones(4), np.ones(1), 1, np.ones(1, bool))
    touch_image(np.zeros(3, np.uint8), 1, 1, 0, 1.0, np.ones(2, np.int64))


if __name__ == "__main__":
    choose_backend("cpu", 0, 1)
    warm_up()
    marks_of(b"")
    cut(b"", (0, 0, 1, 1), np.frombuffer(bytes(8), np.int64))
