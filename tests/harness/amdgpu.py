"""What LLVM's AMDGPU back end makes of ROCm kernels, built away from the GPU or beside it."""

import ctypes
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import tvm
import tvm_ffi
from tvm.support import rocm

from . import compiler, lowering
from .errors import missing

FIELDS = ("group_segment_fixed_size", "max_flat_workgroup_size", "vgpr_count", "vgpr_spill_count")


@dataclass(frozen=True)
class Kernel:
    lds_bytes: int
    max_threads: int
    registers: int
    spills: int
    unfenced: int  # barriers that a write to LDS may not have finished before


@functools.cache
def is_installed() -> bool:
    try:
        return bool(rocm.find_lld() and rocm.callback_rocm_bitcode_path())
    except RuntimeError:
        return False


@functools.cache
def _local_gpu():
    root = Path(tvm.__file__).parent
    includes = [root / "include", tvm_ffi.libinfo.find_include_path()]
    includes += [tvm_ffi.libinfo.find_dlpack_include_path()]
    libraries = [root / "lib" / "libtvm_runtime.so", tvm_ffi.libinfo.find_libtvm_ffi()]
    source = Path(__file__).with_name("amdgpu_device.cc").read_text()
    stub = ctypes.CDLL(str(compiler.extension(source, includes, libraries)))
    stub.install()
    return stub


def build(mod, target, beside: bool = False) -> dict[str, Kernel]:
    if not is_installed():
        missing("ROCm's device libraries and ld.lld")
    kernels = lowering.lower(mod, target)[1]
    _local_gpu().set_present(beside)
    try:
        text = lowering.codegen_build(lowering.finalize(kernels, target), target)
    finally:
        _local_gpu().set_present(False)
    code, _, notes = text.inspect_source("asm").partition("amdhsa.kernels:")
    found = {}
    for note in notes.split("\n  - .")[1:]:
        name = re.search(r"\.symbol:\s+(\w+)", note)[1]
        figures = [int(re.search(rf"{field}:\s+(\d+)", note)[1]) for field in FIELDS]
        body = code.partition(f"\n{name}:")[2].partition(".Lfunc_end")[0]
        found[name] = Kernel(*figures, _unfenced(body))
    return found


def _unfenced(code: str) -> int:
    """Barriers that follow a write, or the start of a block, with no full wait in between."""
    count, pending = 0, False
    for line in map(str.strip, code.splitlines()):
        if line.startswith(("ds_write", "ds_store", ".LBB")):
            pending = True
        elif re.search(r"lgkmcnt\(0\)|dscnt 0x0\b", line):
            pending = False
        elif line.startswith("s_barrier") and not line.startswith("s_barrier_wait"):
            count += pending
    return count
