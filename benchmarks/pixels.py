"""One core's time for an image: each way to decode its crop, and the kernel against a peer."""

import collections
import re
import time

import cykooz_resizer as peer
import numba
import numpy as np
import simplejpeg

from common import PHOTOS, SIDE, photographs, planned, spread
from feedline_server.backends import decode, libraries
from feedline_server.backends.cpu.kernel import warp_image
from feedline_server.backends.jpeg.marks import marks_of
from feedline_server.backends.jpeg.splice import cut
from feedline_server.geometry.scene import LEVELS

images, scene = planned(photographs(PHOTOS) * 3)
warp, regions = scene.passes[0], scene.passes[0].regions()
crops = regions.tolist()
marked = [image._replace(marks=marks_of(image.data)) for image in images]
decoded = [decode.decode_upright(*pair).copy() for pair in zip(images, crops, strict=True)]
out = np.empty(3 * SIDE * SIDE, np.uint8)
fixed = LEVELS.values.ravel(), LEVELS.moments, LEVELS.fill_of(warp), False, out
resizer, target = peer.Resizer(), peer.ImageData(SIDE, SIDE, peer.PixelType.U8x3)
bilinear = peer.ResizeOptions(peer.ResizeAlg.convolution(peer.FilterType.bilinear))
sources = [
    peer.ImageData(*each.shape[1::-1], peer.PixelType.U8x3, each.tobytes()) for each in decoded
]
room = np.empty(max(3 * image.width * image.height for image in images), np.uint8)
WORK = {
    "libjpeg-turbo's decoding of the whole image": lambda n: simplejpeg.decode_jpeg(
        images[n].data, buffer=room
    ),
    "nvImageCodec's decoding of the crop": lambda n: libraries._decode_by_codec(
        images[n], crops[n], libraries._scratch(*crops[n][2:])
    ),
    "Feedline's, cold": lambda n: decode.decode_around(images[n], crops[n]),
    "Feedline's, with the index": lambda n: decode.decode_around(marked[n], crops[n]),
    "Cutting the crop out, for a GPU": lambda n: cut(images[n].data, crops[n], marked[n].marks),
    "Indexing": lambda n: marks_of(images[n].data),
    "The fused kernel": lambda n: warp_image(decoded[n], 0, 0, regions[n], warp.table[n], *fixed),
    "fast_image_resize": lambda n: resizer.resize(sources[n], target, bilinear),
}
times = {name: [] for name in WORK}
for _ in range(6):
    for name, work in WORK.items():
        began = time.perf_counter()
        for number in range(len(images)):
            work(number)
        times[name].append((time.perf_counter() - began) / len(images) * 1e6)
print("| Work | µs |\n|---|---|")
for name, each in times.items():
    print(f"| {name} | {spread(each[1:])} |")
share = sum(image.marks.nbytes + 16 for image in marked) / sum(len(each.data) for each in images)
print(f"\nThe seek index, of the data's size: {share:.1%}")

# Code from Numba's cache cannot be looked at.
afresh = numba.njit(error_model="numpy")(warp_image.py_func)
afresh(decoded[0], 0, 0, regions[0], warp.table[0], *fixed)
products = re.findall(r"vmulps.*%([xyz]mm)", afresh.inspect_asm(afresh.signatures[0]))
print("The kernel's vector multiplications, by register:", dict(collections.Counter(products)))
