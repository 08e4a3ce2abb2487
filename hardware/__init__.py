"""GPU profiles and occupancy. TVM is loaded only for a Target, and NumPy only for occupancy."""

import importlib
from typing import TYPE_CHECKING, Any

from roller.hardware.catalog import gpu_names
from roller.hardware.fleets import find_fleet, fleet_names
from roller.hardware.gpu import GPU, MatrixInstruction
from roller.hardware.lookup import GPULike, get_gpu
from roller.hardware.toolchain import as_built

if TYPE_CHECKING:
    from roller.hardware.residency import Occupancy, occupancy
else:

    def __getattr__(name: str) -> Any:
        if name not in ("Occupancy", "occupancy"):
            raise AttributeError(f"module 'roller.hardware' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}.residency"), name)
        return value


__all__ = [
    "GPU",
    "GPULike",
    "MatrixInstruction",
    "Occupancy",
    "as_built",
    "find_fleet",
    "fleet_names",
    "get_gpu",
    "gpu_names",
    "occupancy",
]
