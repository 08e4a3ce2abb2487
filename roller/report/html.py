"""Reports, configs and footprints as HTML, for a page or for Jupyter."""

import functools
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from roller.config import Config
from roller.footprint import Footprint
from roller.report import wording
from roller.report.rows import Buffer, Row, buffers_of

if TYPE_CHECKING:
    from roller.report.result import Report

_COLOURS = 6  # classes c0 to c5 in the style sheet
_OPEN_SECTIONS = 6  # a longer report opens only the functions with a problem


class Segment(NamedTuple):
    buffer: Buffer
    colour: int
    start_bytes: int


class Bar(NamedTuple):
    """One memory of one GPU. Buffers that share memory lie in different lanes."""

    label: str
    lanes: list[list[Segment]]
    used_bytes: int | None
    limit_bytes: int | None

    @property
    def segments(self) -> list[Segment]:
        return [segment for lane in self.lanes for segment in lane]


class Launch(NamedTuple):
    """One kernel across the fleet."""

    kernel: str
    rows: dict[str, Row]

    @property
    def scale_bytes(self) -> int:
        return max(max(row.limit_bytes, row.smem_bytes or 0) for row in self.rows.values())


def report_html(report: "Report", *, whole_page: bool) -> str:
    functions = {
        name: _launches(list(rows)) for name, rows in groupby(report.rows, lambda r: r.function)
    }
    problems = _problems(report.rows)
    troubled = {row.function for row, _ in problems}
    opened = set(functions) if len(functions) <= _OPEN_SECTIONS else troubled
    template = _environment().get_template("page.html" if whole_page else "report.html")
    return template.render(report=report, functions=functions, problems=problems, opened=opened)


def config_html(config: Config) -> str:
    bar = _footprint_bar(config.footprint)
    return _environment().get_template("config.html").render(config=config, bar=bar)


def footprint_html(footprint: Footprint) -> str:
    template = _environment().get_template("footprint.html")
    return template.render(footprint=footprint, bar=_footprint_bar(footprint))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("roller.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(wording=wording, bars=_bars)
    environment.filters.update(number=wording.number, dims=wording.dims, percent=_percent)
    return environment


def _percent(part: int, whole: int) -> str:
    return f"{100 * min(part / max(whole, 1), 1):.4g}%"


def _problems(rows: list[Row]) -> list[tuple[Row, list[str]]]:
    """Each problem once, with the GPUs that have it."""
    found: dict[object, tuple[Row, list[str]]] = {}
    for row in rows:
        if not row.fits or row.warnings:
            key = row.function, row.kernel, row.reasons, row.warnings, *wording.remedies(row)
            found.setdefault(key, (row, []))[1].append(row.gpu)
    return list(found.values())


def _launches(rows: list[Row]) -> list[Launch]:
    launches: list[Launch] = []
    for row in rows:
        if not launches or launches[-1].kernel != row.kernel or row.gpu in launches[-1].rows:
            launches.append(Launch(row.kernel, {}))
        launches[-1].rows[row.gpu] = row
    return launches


def _bars(row: Row) -> list[Bar]:
    main = [buffer for buffer in row.buffers if buffer.memory != "psum"]
    label = "" if row.psum_bytes is None else "SBUF"
    lanes = _lanes(main, row.static_bytes, row.smem_bytes)
    bars = [Bar(label, lanes, row.smem_bytes, row.limit_bytes)]
    if row.psum_bytes:
        psum = [buffer for buffer in row.buffers if buffer.memory == "psum"]
        allowed = next(limit.allowed for limit in row.limits if "PSUM" in limit.name)
        bars.append(Bar("PSUM", _lanes(psum, 0, row.psum_bytes), row.psum_bytes, allowed))
    return bars


def _footprint_bar(footprint: Footprint) -> Bar:
    total = footprint.total_bytes
    return Bar("", _lanes(list(buffers_of(footprint)), footprint.static_bytes, total), total, None)


def _lanes(buffers: list[Buffer], static: int | None, total: int | None) -> list[list[Segment]]:
    """Each buffer goes in the first lane with room, at its offset if that is known."""
    lanes: list[list[Segment]] = []
    for index, buffer in enumerate(buffers):
        base = (static or 0) if buffer.memory == "dynamic" else 0
        for lane in [*lanes, []]:
            end = max([base, *(s.start_bytes + (s.buffer.nbytes or 0) for s in lane)])
            start = end if buffer.offset_bytes is None else base + buffer.offset_bytes
            has_room = start >= end and (total is None or start + (buffer.nbytes or 0) <= total)
            if has_room or not lane:
                lanes += [] if lane else [lane]
                lane.append(Segment(buffer, index % _COLOURS, start))
                break
    return lanes
