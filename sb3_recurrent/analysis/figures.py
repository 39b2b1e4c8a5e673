"""Figures that need no display."""

import base64
import html
import io
import os
import textwrap
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sb3_recurrent.extras import require

LITERAL = {"parse_math": False, "usetex": False}
"""Options for a text of the user's, in which matplotlib would take `$` for the start of a formula."""
_AXIS_HEIGHT, _AXIS_WIDTH = 0.5, 1.2  # Inches for an axis's numbers and label.


class Shown:
    """A result that a notebook shows as its text, and its figure if matplotlib is installed."""

    plot: Callable[..., Any]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        text = f"<pre>{html.escape(str(self))}</pre>"
        if find_spec("matplotlib") is None:
            return f"{text}<p>Install matplotlib to see the figure.</p>"
        picture = base64.b64encode(_as_png(self.plot())).decode()
        return f'{text}<img src="data:image/png;base64,{picture}">'


def new_panels(n_rows: int, n_columns: int, size: tuple[float, float], **options: Any) -> tuple[Any, list[Any]]:
    """Return a matplotlib figure of `size` inches, and its axes.

    It bypasses pyplot, which would keep it and look for a display.
    """
    figure = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    panels = list(figure.subplots(n_rows, n_columns, squeeze=False, **options).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    figure._repr_png_ = partial(_as_png, figure)  # A notebook knows how to show a figure only once pyplot has drawn one.
    return figure, panels


def add_legends(figure: Any, n_columns: int) -> None:
    """List each panel's lines below it, and enlarge the figure by the room that this takes."""
    width, height = figure.get_size_inches()
    room = width / n_columns - _AXIS_WIDTH
    sizes = []
    for panel in figure.axes:
        column_width = _legend_below(panel, 1)[0] + 0.25
        sizes.append(_legend_below(panel, max(int(room / column_width), 1)))
    widths, heights = zip(*sizes, strict=True)
    rows = [max(heights[first : first + n_columns]) for first in range(0, len(heights), n_columns)]
    figure.set_size_inches(width + n_columns * max(max(widths) - room, 0), height + sum(rows))


def _legend_below(panel: Any, n_columns: int) -> tuple[float, float]:
    """Draw or replace a panel's legend, and return its width and height in inches."""
    shift = require("matplotlib.transforms", "plot").ScaledTranslation(0, -_AXIS_HEIGHT, panel.figure.dpi_scale_trans)
    place = {"loc": "upper left", "bbox_to_anchor": (0, 0), "bbox_transform": panel.transAxes + shift, "borderaxespad": 0}
    # The labels are set afterwards, since some versions of matplotlib drop one that starts with `_`.
    legend = panel.legend(panel.lines, ["label"] * len(panel.lines), ncols=n_columns, frameon=False, fontsize=9, **place)
    for text, line in zip(legend.get_texts(), panel.lines, strict=True):
        text.set(text=wrapped(line.get_label(), 60), **LITERAL)
    return legend.get_window_extent().size / panel.figure.dpi


def wrapped(text: str, width: int) -> str:
    """Break the lines that are longer than `width` characters."""
    return "\n".join(textwrap.fill(line, width) for line in str(text).splitlines())


def _as_png(figure: Any) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png")
    return stream.getvalue()


def saved(figure: Any, path: str | os.PathLike | None) -> Any:
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120, format=Path(path).suffix[1:] or "png")
    return figure
