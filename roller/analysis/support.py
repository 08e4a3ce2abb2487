"""What a kernel needs of a back end, whatever its tiling."""

from roller import dtypes
from roller.analysis.kernel import Kernel
from roller.errors import RollerError
from roller.hardware import GPU
from roller.hardware.toolchain import require_compiler
from roller.model.value import Value, nodes

_GIVEN = ("load", "slot", "scalar")  # values whose range only their type limits
_WITHIN_INT32 = ("bool", "int8", "uint8", "int16", "uint16", "int32")
_LACKING_FUNCTIONS = {
    "metal": {"log1p", "hypot", "nextafter"},
    "webgpu": {"log1p", "hypot", "nextafter", "copysign", "exp10", "log10", "fmod"},
}


def require_support(kernel: Kernel, gpu: GPU) -> None:
    require_compiler(gpu)
    _check_types(kernel, gpu)
    _check_functions(kernel, gpu)
    if "int64" not in gpu.dtypes:
        _check_sizes(kernel, gpu)


def _check_types(kernel: Kernel, gpu: GPU) -> None:
    used = {store.buffer.dtype for store in kernel.stores}
    used.update(node.dtype for node in kernel.nodes if node.dtype != "int64" and node.op != "const")
    if "int64" not in gpu.dtypes and _needs_int64(kernel):
        used.add("int64")
    for dtype in sorted(used):
        if dtypes.bits(dtype) < 8:
            raise RollerError(
                f"TVM cannot address single {dtype} elements on a GPU. Pack them into uint8 or "
                "uint32 words and unpack them in the function, as a quantised linear layer does."
            )
        if dtype not in gpu.dtypes:
            raise RollerError(
                f"The function uses {dtype}, which the {gpu.kind} back end lacks on {gpu.name}. "
                "Convert it to a type that `roller gpus` lists for this GPU."
            )


def _needs_int64(kernel: Kernel) -> bool:
    """Integers that only count or index can be narrowed, as TVM narrows them for WebGPU."""
    addressing = set(nodes(child for read in kernel.loads for child in read.children()))
    return any(node.dtype == "int64" and not _narrows(node, addressing) for node in kernel.nodes)


def _narrows(value: Value, addressing: set[Value]) -> bool:
    if value.op == "const":
        return bool(abs(value.data) < 2**31)
    if value.op == "index":  # a large factor is a hash's, which counts on all 64 bits
        parts = [
            value.args[0],
            *(a for t in value.args[0].walk() if t.op != "data" for a in t.args),
        ]
        return all(
            max(part.hi, -part.lo) < 2**31 or max(map(abs, part.terms.values()), default=0) < 2**16
            for part in parts
        )
    if value.op in _GIVEN or value.op == "LShift":
        return False
    if value.op == "Cast" and value.args[0].dtype in _WITHIN_INT32:
        return True
    return value in addressing or not any(node.op in _GIVEN for node in nodes([value]))


def _check_functions(kernel: Kernel, gpu: GPU) -> None:
    called = {node.data.rpartition(".")[2] for node in kernel.nodes if node.op == "call"}
    if lacking := called.intersection(_LACKING_FUNCTIONS.get(gpu.kind, ())):
        raise RollerError(
            f"The function calls {min(lacking)}, which the {gpu.kind} back end lacks. "
            "Write it with other functions."
        )


def _check_sizes(kernel: Kernel, gpu: GPU) -> None:
    for buffer in (*(store.buffer for store in kernel.stores), *(v.data for v in kernel.loads)):
        if buffer.size.lo >= 2**31:
            raise RollerError(
                f"{buffer.name} has {buffer.size.lo:,} elements, and {gpu.name} has no 64-bit "
                "integers to index them with. Split it into parts of under 2^31."
            )
