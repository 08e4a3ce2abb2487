"""Executes the GPU source that TVM generates on the CPU, with only g++.

    arrays = harness.random_arguments(func, sizes={"n": 37})
    expected = harness.reference(func, arrays)
    for order in ("forward", "reverse"):
        actual = harness.run(scheduled, "nvidia/nvidia-a100", arrays, order=order)

An access outside its array, a misaligned access, a divergent barrier or warp collective, and a
launch beyond the limits raise `Fault`. Races and reads of unwritten memory show as wrong values:
workspaces, shared and local arrays start as 0xFF bytes, and threads take turns in the given order.

The target's kind chooses CUDA, Metal or ROCm. `build` gives a `Program` to run many times, whose
`profile` reports bank conflicts. TVM's pass options are those of the current `PassContext`.

WebGPU and OpenCL kernels go to real implementations instead, and `amdgpu` and `nvrtc` ask real
compilers. A test that needs one which is not installed is skipped, or fails if
$ROLLER_REQUIRE_COMPILERS is set.

Compiled code is kept in $ROLLER_HARNESS_CACHE, or else in the temporary folder.
"""

from . import amdgpu, lowering, nvrtc
from .arguments import random_arguments, reference
from .errors import CompileError, Fault
from .execution import Profile
from .program import Program, build, run

__all__ = [
    "CompileError",
    "Fault",
    "Profile",
    "Program",
    "amdgpu",
    "build",
    "lowering",
    "nvrtc",
    "random_arguments",
    "reference",
    "run",
]
