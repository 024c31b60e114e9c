"""The kernels' source, with the constants that it shares with the host."""

from __future__ import annotations

import importlib.resources
from types import ModuleType

from feedline_server.codecs.jpeg import frame, huffman, scan
from feedline_server.kernels import changes, step, warp
from feedline_server.kernels.cuda import gather, program, steps, warps
from feedline_server.transforms import affine, filters, noise

KERNELS = (
    *("decode_runs", "convert_colours"),
    *("find_taps", "warp_pixels"),
    *("count_levels", "fill_levels", "blur_down", "change_pixels"),
)
# No multiplication is fused with an addition, as none is on the CPU.
OPTIONS = ("--fmad=false",)
# Each file's constants. Where names clash, the last module's counts.
_CONSTANTS = {
    "jpeg": (frame, huffman, scan, gather),
    "warp": (filters, noise, warp, warps),
    "steps": (affine, filters, changes, step, steps),
}


def kernel_source() -> str:
    files = (f"namespace {name} {{\n{_file(name, *each)}}}\n" for name, each in _CONSTANTS.items())
    return _file("common", program) + "".join(files)


def _file(name: str, *modules: ModuleType) -> str:
    names = {key: value for module in modules for key, value in vars(module).items()}
    public = {key: value for key, value in names.items() if key.isupper() and key[0] != "_"}
    numbers = ", ".join(f"{n} = {v}" for n, v in public.items() if type(v) is int and v < 1 << 31)
    text = (importlib.resources.files(__package__) / "kernels" / f"{name}.cu").read_text("utf-8")
    return f'enum : int {{ {numbers} }};\n#line 1 "{name}.cu"\n{text}'
