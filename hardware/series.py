"""Reads the product table, series.toml, into tables like those of products.toml."""

from collections.abc import Mapping
from typing import Any

from roller.hardware.figures import read_data

_COLUMNS = ("sm_count", "clock_ghz", "dram_gbps", "l2_bytes", "memory_bytes")
_MARKS = {"~": "Estimated from chips of its kind", "*": "Recalled from the vendor's specifications"}


def read_series() -> dict[str, Any]:
    """Each row's table, by the product's name."""
    return dict(
        _table(row, series)
        for series in read_data("series").values()
        for row in series["rows"].splitlines()
    )


def _table(row: str, series: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    name, arch, *rest = row.split(maxsplit=2 + len(_COLUMNS))
    cells, aliases = rest[: len(_COLUMNS)], rest[len(_COLUMNS) :]
    sm_count, clock_ghz, dram_gbps, l2_mib, sizes = (cell.lstrip("~*") for cell in cells)
    marked = {key: _MARKS[c[0]] for key, c in zip(_COLUMNS, cells, strict=True) if c[0] in _MARKS}
    if "memory_share" in series:  # the share is an estimate, whatever the size's source
        marked.pop("memory_bytes", None)
    return name, {
        "extends": arch,
        **{key: value for key, value in series.items() if key != "rows"},
        "aliases": [alias for text in aliases for alias in text.split(",")],
        "arch": arch,
        "sm_count": int(sm_count),
        "clock_ghz": float(clock_ghz),
        "dram_gbps": float(dram_gbps),
        "l2_bytes": int(float(l2_mib) * 2**20),
        "memory_gb": [int(size) for size in sizes.split("/")],
        "sources": series.get("sources", {}) | marked,
    }
