"""Prints the PTX of a CUDA C file. It runs where NVIDIA's NVRTC wheels are installed."""

import ctypes
import sys
import sysconfig
from pathlib import Path

NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
# The driver compiles PTX for any later GPU, and the V100 is the first with tensor cores.
OPTIONS = [
    "--gpu-architecture=compute_70",
    "--std=c++17",
    f"-I{NVIDIA}/cuda_runtime/include",
    f"-I{NVIDIA}/cuda_nvcc/include",
]


def output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, kind: str) -> str:
    size = ctypes.c_size_t()
    nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{kind}"](program, text)
    return text.value.decode()


def main(source: Path) -> None:
    nvrtc = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.11.2"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )
    options = (ctypes.c_char_p * len(OPTIONS))(*map(str.encode, OPTIONS))
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) != 0:
        sys.exit(output(nvrtc, program, "ProgramLog"))
    print(output(nvrtc, program, "PTX").rstrip())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
