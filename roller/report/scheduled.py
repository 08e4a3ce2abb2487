"""Reads the kernels of a scheduled function from TVM's own lowering."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.tirx.build import codegen_build

from roller.hardware import GPU
from roller.idle import idle_launch
from roller.read.bounds import Scope, launch_sites, unbounded
from roller.read.ir import Refused, attempting, nodes
from roller.report import features, shared
from roller.report.rows import Dims, Kernel, kernel_name, product

_DYNAMIC_BYTES = "tirx.use_dyn_shared_memory"
# Launch parameters that are flags, and so have no argument.
_FLAGS = (
    "tirx.use_programtic_dependent_launch",
    "tirx.use_cooperative_launch",
    "tirx.use_required_block_dimension",
)
_ON_HOST = "Some of its work is bound to no thread, and would run on the host. Bind its loops."
_TILE_NODES = (tirx.TilePrimitiveCall, tirx.ScopeIdDefStmt)


def is_scheduled(func: Any) -> bool:
    """Whether the function says where its work runs."""
    if func.attrs.get("tirx.is_scheduled") or _is_tile_level(func):
        return True
    if any(loop.thread_binding is not None for loop in nodes(func.body, tirx.For)):
        return True
    return any(attr.attr_key == "thread_extent" for attr in nodes(func.body, tirx.AttrStmt))


def _is_tile_level(func: Any) -> bool:
    return any(
        not isinstance(stmt, tirx.AttrStmt) or stmt.attr_key == "tirx.device_entry"
        for stmt in nodes(func.body, (tirx.AttrStmt, *_TILE_NODES))
    )


def callees(func: Any, mod: Any) -> dict[Any, Any]:
    """The PrimFuncs that a function calls, directly or not."""
    found: dict[Any, Any] = {}
    pending = [func] if mod is not None and len(mod.functions) > 1 else []
    while pending:
        for call in nodes(pending.pop().body, tvm.ir.Call):
            if isinstance(call.op, tvm.ir.GlobalVar) and call.op not in found:
                found[call.op] = mod[call.op]
                pending.append(found[call.op])
    return found


class Scheduled:
    """A scheduled function, to be lowered for one target after another."""

    def __init__(
        self, name: str, func: Any, helpers: Mapping[Any, Any], upper_bounds: Mapping[str, int]
    ) -> None:
        self.name, self.func, self.scope = name, func, Scope(upper_bounds)
        self.is_tile_level = _is_tile_level(func)
        # A private function gets no host code, and a bound one would ignore the GPU asked for.
        entry = func.with_attr("global_symbol", name).without_attr("target")
        self._mod = tvm.IRModule({tvm.ir.GlobalVar(name): entry, **helpers})

    @cached_property
    def declared(self) -> set[str]:
        """The names of the buffers that the author wrote."""
        names: set[str] = set()
        for stmt in nodes(self.func.body, (s_tir.SBlock, tirx.AllocBuffer, tirx.DeclBuffer)):
            buffers = stmt.alloc_buffers if isinstance(stmt, s_tir.SBlock) else [stmt.buffer]
            names.update(str(buffer.name) for buffer in buffers)
        return names

    def bound_to(self, target: Any) -> Any:
        with attempting("lower it"):
            return tirx.transform.BindTarget(target.with_host("llvm"))(self._mod)

    def kernels(self, gpu: GPU) -> list[Kernel]:
        """Every launch of every branch, in program order."""
        try:
            with gpu.target, _pass_context(), attempting("lower it"):
                lowered = self._pipeline(gpu)[0](self.bound_to(gpu.target))
        except Refused as refusal:
            return [Kernel(kernel_name(self.name), doubts=(str(refusal),))]
        host = lowered[self.name].body
        kernels = [
            self._read(call, lowered[call.args[0].value], scope, gpu)
            for call, scope in launch_sites(host, self.scope)
        ]
        # TVM accepts such a function, which then reaches for the GPU's memory from the CPU.
        stores = nodes(host, tirx.BufferStore)
        if not kernels or any(store.buffer.scope() == "global" for store in stores):
            kernels = kernels or [Kernel(kernel_name(self.name))]
            return [kernel._replace(doubts=(*kernel.doubts, _ON_HOST)) for kernel in kernels]
        return kernels

    def _pipeline(self, gpu: GPU) -> Any:
        """TVM's passes: for the whole function, then to finish the host and the device."""
        return tirx.get_tir_pipeline("tirx" if self.is_tile_level else "s_tir")

    def _read(self, call: Any, func: Any, scope: Scope, gpu: GPU) -> Kernel:
        tags = [str(tag) for tag in call.attrs.launch_params if tag not in _FLAGS]
        name, *args = call.args
        split = len(args) - len(tags)
        extents = dict(zip(tags, args[split:], strict=True))
        sizes = {tag: scope.largest(extent) for tag, extent in extents.items()}
        allocated = nodes(func.body, tirx.AllocBuffer)
        inside = scope.binding(dict(zip(func.params, args[:split], strict=False)))
        buffers, static_bytes = shared.arrays(func, allocated, gpu.kind, inside, self.declared)
        doubts = self._build_doubts(func, allocated, gpu)
        doubts += features.cluster_doubts(product(_dims(sizes, "clusterCtaIdx")), gpu)
        if unknown := [extents[tag] for tag, size in sizes.items() if size is None]:
            doubts.append(unbounded(scope.open_symbols(unknown)))
        shape = _dims(sizes, "threadIdx"), _dims(sizes, "blockIdx")
        dynamic_bytes = sizes.get(_DYNAMIC_BYTES, 0)
        kernel = Kernel(str(name.value), buffers, static_bytes, dynamic_bytes, *shape)
        threads, iterations = product(shape[0] + shape[1]), partial(_iterations, func.body, inside)
        slow = threads and idle_launch(kernel.name, threads, iterations, gpu)
        return kernel._replace(doubts=tuple(doubts), warnings=(slow,) if slow else ())

    def _build_doubts(self, func: Any, allocated: list[Any], gpu: GPU) -> list[str]:
        """Why a kernel that lowers would still not compile."""
        doubts = list(features.missing_features(func, allocated, gpu))
        if doubts or gpu.kind not in features.GENERATED_KINDS:
            return [*doubts, *features.symbolic_static_arrays(allocated)]
        mod = tvm.IRModule({str(func.attrs["global_symbol"]): func})
        try:
            with attempting("generate its code"):
                codegen_build(self._pipeline(gpu)[2]()(mod), gpu.target)
        except Refused as refusal:
            return [str(refusal)]
        return []


def _iterations(stmt: Any, scope: Scope) -> int:
    """Of the longest chain of nested loops. A loop of unknown length counts once."""
    parts = getattr(stmt, "seq", None) or [
        part for name in ("body", "then_case", "else_case") if (part := getattr(stmt, name, None))
    ]
    inner = max((_iterations(part, scope) for part in parts), default=1)
    return inner * (scope.largest(stmt.extent) or 1) if isinstance(stmt, tirx.For) else inner


def _dims(sizes: Mapping[str, int | None], prefix: str) -> Dims:
    """TVM's runtime launches an extent of zero as one."""
    extents = (sizes.get(f"{prefix}.{axis}", 1) for axis in "xyz")
    return tuple(1 if extent == 0 else extent for extent in extents)


def _pass_context() -> Any:
    """The caller's options, less a pass that takes a quarter of the time and moves no array."""
    current = tvm.transform.PassContext.current()
    return tvm.transform.PassContext(
        opt_level=current.opt_level,
        required_pass=list(current.required_pass),
        disabled_pass=list(current.disabled_pass),
        config={**dict(current.config.items()), "tirx.disable_cse_tir": True},
    )
