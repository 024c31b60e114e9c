"""The GPU kernels, compiled ahead for each architecture. An image's build runs this file."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from feedline_server.kernels.cuda.source import kernel_source

# No multiplication is fused with an addition, as none is on the CPU.
OPTIONS = ("--fmad=false",)


def path_for(architecture: str) -> Path | None:
    """Named after the source, so that no other release's kernels are ever loaded."""
    if not (folder := os.environ.get("FEEDLINE_CUBIN_DIR")):
        return None
    source = hashlib.sha256(kernel_source().encode()).hexdigest()[:16]
    return Path(folder, f"{source}-sm_{architecture}.cubin")


def _compile_all() -> None:
    from cupy.cuda import nvrtc

    for architecture in map(str, nvrtc.getSupportedArchs()):
        path = path_for(architecture)
        assert path is not None, "FEEDLINE_CUBIN_DIR is not set"
        program = nvrtc.createProgram(kernel_source(), "kernels.cu", [], [])
        # CuPy flushes denormals when it compiles.
        options = [*OPTIONS, "-ftz=true", f"--gpu-architecture=sm_{architecture}"]
        nvrtc.compileProgram(program, options)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(nvrtc.getCUBIN(program))


if __name__ == "__main__":
    _compile_all()
