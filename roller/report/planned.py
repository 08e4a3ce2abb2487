"""The kernels that Roller's config for an unscheduled function would launch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from roller.config import Backend, Config
from roller.emit import Launch, idle, launches
from roller.errors import RollerError
from roller.hardware import GPU, as_built
from roller.node import PrimFuncNode
from roller.report import wording
from roller.report.growth import Growth
from roller.report.rows import Dims, Kernel, Origin, Repair, Row, buffers_of, judge, kernel_name
from roller.report.search import Pins, Search


class Request(NamedTuple):
    """What the user wants of the unscheduled functions."""

    configs: tuple[Config, ...]
    pins: Pins
    opt_shapes: Mapping[str, int]

    def require_used(self, functions: Iterable["Planned"], *, is_selection: bool) -> None:
        """A choice that applied to nothing would make a verdict on something else."""
        functions = list(functions)
        if self.pins.any and self.configs:
            raise RollerError("Give either a config, or block, rstep and stages. Drop one.")
        if (self.pins.any or self.configs) and not functions:
            raise RollerError(
                "The functions are already scheduled, so no config or tile applies to them. "
                "Leave it out, or check the unscheduled function."
            )
        used = {config.fingerprint for function in functions for config in function.given}
        unused = any(config.fingerprint not in used for config in self.configs)
        # A whole module's configs may be given for a few of its functions.
        if unused and not (is_selection and used):
            raise RollerError(
                "The config was made for a different function. "
                "Give its block, rstep and stages instead, or emit one for this function."
            )


class Planned:
    """An unscheduled function, read once for every GPU."""

    def __init__(
        self, name: str, func: Any, request: Request, upper_bounds: Mapping[str, int]
    ) -> None:
        self.name, self.func = name, func
        self._pins, self._upper_bounds = request.pins, upper_bounds
        self.given: list[Config] = []
        self.reported: dict[GPU, Config | None] = {}
        self.search: Search | None = None
        try:
            node = PrimFuncNode(func)  # without the bounds, as `apply_config` will read it
        except RollerError as error:
            self._obstacle = str(error)
            return
        self.given = [c for c in request.configs if c.fingerprint == node.model.fingerprint]
        typical = {key: n for key, n in request.opt_shapes.items() if key in node.symbols}
        if self.given:
            ranked_for = zip(node.symbols, self.given[0].sizes, strict=False)
            typical = {symbol: n for symbol, (_, n) in ranked_for} | typical
        sizes = {
            s.name: min(n, upper_bounds.get(s.name, n)) for s, n in node.sizes(typical).items()
        }
        self.search = Search(node, sizes)
        self._require_pins_suit(self.search)

    def _require_pins_suit(self, search: Search) -> None:
        try:
            search.require_valid(self._pins)
        except RollerError as error:
            raise RollerError(f"{self.name}: {error}") from None

    def rows(self, gpu: GPU) -> list[Row]:
        origin: Origin = "given" if self.given or self._pins.any else "chosen"
        self.reported[gpu] = None
        if self.search is None:
            return [self._unknown(gpu, origin, f"Roller cannot schedule it: {self._obstacle}")]
        config, refusal = self._config(self.search, gpu)
        if config is None:
            rows = [self._unknown(gpu, origin, refusal)]
        else:
            made, built = launches(self.search.node, config), as_built(gpu)
            kernels = self._kernels(self.search.node, made, gpu)
            rows = [replace(judge(self.name, k, built, origin), config=config) for k in kernels]
            if found := idle(self.search.node, config, gpu):
                slow = next(n for n, each in enumerate(made) if each.kernel is found.kernel)
                rows[slow] = replace(rows[slow], warnings=(str(found),))
            self.reported[gpu] = config
        if config and refusal and not any(row.fits is False for row in rows):
            rows = [replace(row, doubts=(*row.doubts, refusal)) for row in rows]
        if origin == "given" and (refusal or any(row.fits is False for row in rows)):
            repair = _repair(self.search, gpu, config)
            rows = [row if row.fits else replace(row, repair=repair) for row in rows]
        return rows

    def _config(self, search: Search, gpu: GPU) -> tuple[Config | None, str]:
        """The config to report, and why Roller would not emit it, if it would not."""
        pins = self._pins
        if self.given:
            given = next((c for c in self.given if c.gpu == gpu.name), self.given[0])
            if _runs_on(given, gpu) and search.best(gpu):
                return given, ""
            pins = Pins.of(given)
        try:
            return search.emit(gpu, pins), ""
        except RollerError as error:
            return search.beyond_limits(gpu, pins), str(error)

    def _unknown(self, gpu: GPU, origin: Origin, reason: str) -> Row:
        return judge(self.name, Kernel(kernel_name(self.name), doubts=(reason,)), gpu, origin)

    def _kernels(self, node: PrimFuncNode, made: list[Launch], gpu: GPU) -> list[Kernel]:
        kernels = []
        for index, launch in enumerate(made):
            grid, doubts = Growth(node.model, launch.blocks, gpu, self._upper_bounds).at_bounds()
            kernels.append(_kernel(kernel_name(self.name, index), launch, grid, doubts))
        return kernels


def obstacle(node: PrimFuncNode, config: Config, gpu: GPU) -> str:
    """Why a config would not build or launch on a GPU, if it would not."""
    if not _runs_on(config, gpu):
        return "It uses features that this one lacks, or lacks some that this one has."
    kernels = (_kernel("", launch, launch.grid) for launch in launches(node, config))
    rows = (judge("", kernel, as_built(gpu), "given") for kernel in kernels)
    return next((reason for row in rows for reason in row.reasons), "")


def _kernel(name: str, launch: Launch, grid: Dims, doubts: tuple[str, ...] = ()) -> Kernel:
    footprint = launch.footprint
    smem = buffers_of(footprint), footprint.static_bytes, footprint.dynamic_bytes
    return Kernel(name, *smem, (launch.threads, 1, 1), grid, launch.registers, doubts)


def _runs_on(config: Config, gpu: GPU) -> bool:
    """Whether the config's schedule builds for a GPU as it is."""
    offered = {instruction.name for instruction in gpu.instructions}
    used = {plan.instruction.name for plan in config.kernels if plan.instruction}
    return config.backend == Backend.of(gpu) and used <= offered


def _repair(search: Search, gpu: GPU, config: Config | None) -> Repair | None:
    if not (best := search.best(gpu)):
        return None
    if config is None:
        return Repair(best, (wording.tiling(best),), None)
    # A config from another GPU carries that GPU's estimate.
    here = config if config.gpu == gpu.name else search.beyond_limits(gpu, Pins.of(config))
    slowdown = best.latency_us / here.latency_us if here else None
    return Repair(best, _changes(config, best), slowdown)


def _changes(old: Config, new: Config) -> tuple[str, ...]:
    before, after = (
        {
            "stages": config.stages,
            "step": wording.dims(config.rstep),
            "tile": wording.dims(config.block),
            "threads": config.threads,
            "split": config.split,
            "family": config.family,
        }
        for config in (old, new)
    )
    return tuple(f"{key} {was} to {after[key]}" for key, was in before.items() if was != after[key])
