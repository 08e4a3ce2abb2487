"""A report as JSON data and as CSV."""

import csv
import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from roller.report.rows import Row

if TYPE_CHECKING:
    from roller.report.fleet import FleetChoice
    from roller.report.result import Report

VERSION = 1

_SCALARS = (
    "function",
    "kernel",
    "gpu",
    "origin",
    "verdict",
    "smem_bytes",
    "static_bytes",
    "dynamic_bytes",
    "psum_bytes",
    "limit_bytes",
    "headroom_bytes",
    "needs_opt_in",
    "threads",
    "blocks_per_sm",
    "occupancy",
    "limiter",
)
_COMPILED = ("registers", "spilled_bytes")
_CSV_COLUMNS = (
    *_SCALARS,
    "grid_x",
    "grid_y",
    "grid_z",
    "buffers",
    "reasons",
    "repair",
    "warnings",
    "scratch_bytes",
    "registers",
    *(f"compiled_{name}" for name in _COMPILED),
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def to_dict(report: "Report") -> dict[str, Any]:
    return {
        "version": VERSION,
        "fits": report.fits,
        "gpus": report.gpus,
        "rows": [_row(row) for row in report.rows],
        "fleet": {name: choice and _choice(choice) for name, choice in report.fleet.items()},
    }


def _row(row: Row) -> dict[str, Any]:
    repair = row.repair and {
        "config": row.repair.config.to_dict(),
        "changes": list(row.repair.changes),
        "slowdown": row.repair.slowdown,
    }
    return {name: getattr(row, name) for name in _SCALARS} | {
        "fits": row.fits,
        "block": row.block and list(row.block),
        "grid": row.grid and list(row.grid),
        "buffers": [buffer._asdict() for buffer in row.buffers],
        "limits": [limit._asdict() for limit in row.limits],
        "reasons": list(row.reasons),
        "warnings": list(row.warnings),
        "scratch_bytes": row.scratch_bytes,
        "registers": row.registers,
        "compiled": row.compiled and row.compiled._asdict(),
        "config": row.config and row.config.to_dict(),
        "repair": repair,
    }


def _choice(choice: "FleetChoice") -> dict[str, Any]:
    return {
        "block": list(choice.block),
        "rstep": list(choice.rstep),
        "stages": choice.stages,
        "slowdowns": choice.slowdowns,
        "configs": {gpu: config.to_dict() for gpu, config in choice.configs.items()},
    }


def to_csv(rows: Iterable[Row]) -> str:
    """An unknown value is an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_CSV_COLUMNS)
    for row in rows:
        sizes = (f"{b.name}={'?' if b.nbytes is None else b.nbytes}" for b in row.buffers)
        cells = [getattr(row, name) for name in _SCALARS]
        cells += [*(row.grid or (None,) * 3), "; ".join(sizes), " ".join(row.reasons)]
        cells += [row.repair and str(row.repair), " ".join(row.warnings)]
        cells += [row.scratch_bytes, row.registers]
        cells += [getattr(row.compiled, name, None) for name in _COMPILED]
        writer.writerow(map(_inert, cells))
    return text.getvalue()


def _inert(cell: object) -> object:
    """Spreadsheets run text that looks like a formula, unless it starts with an apostrophe."""
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell
