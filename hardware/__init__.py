"""GPU profiles and occupancy. TVM is loaded only to make or to read a Target."""

from roller.hardware.catalog import gpu_names
from roller.hardware.gpu import GPU, MatrixInstruction
from roller.hardware.lookup import GPULike, get_gpu
from roller.hardware.residency import Occupancy, occupancy
from roller.hardware.toolchain import as_built

__all__ = [
    "GPU",
    "GPULike",
    "MatrixInstruction",
    "Occupancy",
    "as_built",
    "get_gpu",
    "gpu_names",
    "occupancy",
]
