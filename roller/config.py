"""A config: every choice that a schedule needs, and what Roller predicts of the result."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from roller import dtypes
from roller.footprint import Footprint

if TYPE_CHECKING:
    from roller.hardware import GPU

Family: TypeAlias = Literal[
    "elementwise", "transpose", "reduction", "gemv", "contraction", "tensorcore", "fallback"
]

WORD_BITS = 32
# The buffers that every device of a back end binds to one kernel: WebGPU's default, Vulkan's
# required minimum, Metal's 31 less the one for scalars, and half of the bytes that the others allow
# for parameters (1,024 in OpenCL, 4,096 in CUDA and HIP).
_BINDINGS = {"webgpu": 8, "vulkan": 4, "metal": 30, "opencl": 64, "cuda": 256, "rocm": 256}


class Backend(NamedTuple):
    """What a schedule must know of the GPU, so that a stored config needs no profile."""

    kind: str
    warp_size: int
    has_shuffle: bool
    has_async_copy: bool
    has_int64: bool
    max_vector_lanes: int
    max_grid_x: int
    narrow_floats: tuple[str, ...]  # bf16 and fp8 types that it stores as they are

    @classmethod
    @functools.lru_cache(maxsize=128)
    def of(cls, gpu: "GPU") -> "Backend":
        matrix_types = {i.input_dtype for i in gpu.instructions if gpu.kind == "cuda"}
        return cls(
            gpu.kind,
            gpu.warp_size,
            gpu.has_shuffle,
            gpu.has_async_copy,
            "int64" in gpu.dtypes,
            gpu.max_vector_lanes,
            # TVM's web runtime folds a longer grid itself, and then runs one block too many.
            gpu.max_grid_dims[gpu.kind == "webgpu"],
            # Elsewhere TVM widens them, shared buffers included.
            tuple(sorted(filter(dtypes.is_narrow_float, matrix_types))),
        )

    @property
    def max_buffers(self) -> int:
        return _BINDINGS[self.kind]

    def emulates(self, dtype: str) -> bool:
        """Whether Roller converts a float's bits itself."""
        return dtypes.is_narrow_float(dtype) and dtype not in self.narrow_floats

    def per_word(self, dtype: str) -> int:
        """The elements of a caller's tensor that share a word, where only words can be accessed.

        WGSL has no type under 32 bits but f16.
        """
        packs = self.kind == "webgpu" and dtype != "float16"
        return max(WORD_BITS // dtypes.bits(dtype), 1) if packs else 1

    def computed_as(self, dtype: str) -> str:
        """The type in which arithmetic is done. No GPU has any for 8-bit floats."""
        if self.emulates(dtype) or dtype.startswith("float8"):
            return "float32"
        if (dtype == "int64" and not self.has_int64) or (
            "int" in dtype and self.per_word(dtype) > 1
        ):
            return "uint32" if dtype.startswith("u") else "int32"
        return dtype

    def held_as(self, dtype: str) -> str:
        """The type of a kernel's own arrays: its registers, shared memory and global scratch."""
        if self.emulates(dtype) or dtype == "bool":
            if self.per_word(dtype) > 1:
                return "uint32"
            return dtype if dtype == "bool" else f"uint{dtypes.bits(dtype)}"
        return dtype if dtypes.is_float(dtype) else self.computed_as(dtype)


class Instruction(NamedTuple):
    """The matrix instruction that a kernel uses."""

    name: str
    family: str
    shape: tuple[int, int, int]
    accumulator_dtype: str


class Plan(NamedTuple):
    """The tiling of one fused kernel. A split reduction adds launches to it, not plans."""

    family: Family
    block: tuple[int, ...]  # a block's tile of each spatial axis
    rstep: tuple[int, ...]  # what a block takes of each reduction axis in one step
    threads: int
    stages: int
    split: int  # blocks that share one reduction
    inner: tuple[int, int]  # rows and columns of a thread's tile; a warp's on tensor cores
    vector: int  # consecutive elements that a thread takes at once
    reduce_threads: int  # threads that share one reduction
    raster: int  # rows of tiles that neighbouring blocks cover, for reuse in L2
    instruction: Instruction | None
    footprint: Footprint
    workspace_bytes: int
    registers: int  # a thread's, estimated
    latency_us: float  # estimated
    bound: str  # the term of the estimate that dominates


@dataclass(frozen=True, repr=False)
class Config:
    """One way to run a function on a GPU. The tile is that of its heaviest kernel."""

    gpu: str
    backend: Backend
    fingerprint: str  # of the function's structure
    sizes: tuple[tuple[str, int], ...]  # the typical value of each symbol, as it was ranked
    kernels: tuple[Plan, ...]  # in launch order
    main: int = 0  # which of them is the heaviest

    @property
    def plan(self) -> Plan:
        return self.kernels[self.main]

    @property
    def family(self) -> Family:
        return self.plan.family

    @property
    def block(self) -> list[int]:
        return list(self.plan.block)

    @property
    def rstep(self) -> list[int]:
        return list(self.plan.rstep)

    @property
    def threads(self) -> int:
        return self.plan.threads

    @property
    def stages(self) -> int:
        return self.plan.stages

    @property
    def split(self) -> int:
        return self.plan.split

    @property
    def bound(self) -> str:
        return self.plan.bound

    @property
    def use_tc(self) -> bool:
        return any(plan.instruction for plan in self.kernels)

    @property
    def latency_us(self) -> float:
        return sum(plan.latency_us for plan in self.kernels)

    @property
    def footprint(self) -> Footprint:
        """The shared memory of the kernel that needs most."""
        return max((plan.footprint for plan in self.kernels), key=lambda f: f.total_bytes)

    @property
    def workspace_bytes(self) -> int:
        """Global scratch, at the typical value of each symbol."""
        return sum(plan.workspace_bytes for plan in self.kernels)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with the format's version."""
        from roller import storage

        return storage.config_to_dict(self)

    @classmethod
    def from_dict(cls, data: object) -> "Config":
        from roller import storage

        return storage.config_from_dict(data)

    def _repr_html_(self) -> str:
        from roller.report import html

        return html.config_html(self)

    def __repr__(self) -> str:
        return (
            f"Config({self.family} on {self.gpu}, block={self.block}, rstep={self.rstep}, "
            f"threads={self.threads}, stages={self.stages}, split={self.split}, "
            f"smem_bytes={self.footprint.total_bytes}, latency_us={self.latency_us:.1f})"
        )
