"""One core's time for an image: each way to decode its crop, and the kernel against a peer."""

import collections
import re
import time

import cykooz_resizer as peer
import numba
import numpy as np
import simplejpeg
from nvidia import nvimgcodec as codec

from common import PHOTOS, SIDE, check_close, photographs, planned, sized, spread
from feedline_server.codecs.decode import decode_stored
from feedline_server.codecs.images import ADDRESS, LENGTH, MARK_COUNT
from feedline_server.codecs.jpeg.marks import marks_of
from feedline_server.kernels.cpu.kernel import warp_image
from feedline_server.kernels.pixel_plan import LEVELS
from feedline_server.kernels.warp import FLIP

images, geometry = planned(photographs(PHOTOS) * 3)
marked, _ = planned(photographs(PHOTOS) * 3, indexed=True)
warp, regions, table = geometry.passes[0], geometry.regions, images.table
files = list(map(images.file, range(len(table))))
decoded = [decode_stored(images, n, region).copy() for n, region in enumerate(regions)]
out = np.empty(3 * SIDE * SIDE, np.uint8)
fixed = LEVELS.values.ravel(), LEVELS.moments, LEVELS.fill_for(warp), False, out
kernel = numba.njit(error_model="numpy")(warp_image.py_func)
resizer, target = peer.Resizer(), peer.ImageData(SIDE, SIDE, peer.PixelType.U8x3)
bilinear = peer.ResizeOptions(peer.ResizeAlg.convolution(peer.FilterType.bilinear))
sources = [
    peer.ImageData(*each.shape[1::-1], peer.PixelType.U8x3, each.tobytes()) for each in decoded
]
room = np.empty(3 * images.upright_sizes.prod(axis=1).max(), np.uint8)
on_cpu = [codec.Backend(codec.BackendKind.CPU_ONLY)]
decoder = codec.Decoder(codec.NVIMGCODEC_DEVICE_CPU_ONLY, 1, on_cpu, ":fancy_upsampling=1")
streams = [
    codec.CodeStream(file).get_sub_code_stream(region=codec.Region(y, x, y + height, x + width))
    for file, (x, y, width, height) in zip(files, regions.tolist(), strict=True)
]
WORK = {
    "libjpeg-turbo's decoding of the whole image": lambda n: simplejpeg.decode_jpeg(
        files[n], buffer=room
    ),
    "nvImageCodec's decoding of the crop": lambda n: decoder.decode(streams[n]),
    "Feedline's, cold": lambda n: decode_stored(images, n, regions[n]),
    "Feedline's, with the index": lambda n: decode_stored(marked, n, regions[n]),
    "Indexing": lambda n: marks_of(table[n, ADDRESS, None], table[n, LENGTH, None]),
    "The fused kernel": lambda n: kernel(
        decoded[n].ravel(), 3 * regions[n, 2], regions[n], warp.table[n], *fixed
    ),
    "fast_image_resize": lambda n: resizer.resize(sources[n], target, bilinear),
}
for number, (x, y, width, height) in enumerate(regions.tolist()):
    # Copies, since each result holds only until the next call.
    whole, by_nvidia, _, indexed = (np.array(work(number)) for work in list(WORK.values())[:4])
    WORK["The fused kernel"](number)
    WORK["fast_image_resize"](number)
    check_close("libjpeg-turbo", decoded[number], whole[y : y + height, x : x + width], 0)
    check_close("The decoder with the index", decoded[number], indexed, 0)
    check_close("nvImageCodec", decoded[number], by_nvidia, 0)
    # The peer does not flip, and rounds between its two passes.
    resized = np.frombuffer(target.get_buffer(), np.uint8).reshape(SIDE, SIDE, 3)
    flipped = resized[:, ::-1] if warp.table[number, FLIP] else resized
    check_close("fast_image_resize", out.reshape(SIDE, SIDE, 3), flipped, 2)
times = {name: [] for name in WORK}
for _ in range(sized(6, 2)):
    for name, work in WORK.items():
        began = time.perf_counter()
        for number in range(len(files)):
            work(number)
        times[name].append((time.perf_counter() - began) / len(files) * 1e6)
print("| Work | µs |\n|---|---|")
for name, each in times.items():
    print(f"| {name} | {spread(each[1:])} |")
share = (8 * marked.table[:, MARK_COUNT] + 16).sum() / table[:, LENGTH].sum()
print(f"\nThe seek index, of the data's size: {share:.1%}")

products = re.findall(r"vmulps.*%([xyz]mm)", kernel.inspect_asm(kernel.signatures[0]))
print("The kernel's vector multiplications, by register:", dict(collections.Counter(products)))
