"""Plots by Matplotlib, as SVG that takes its ink from the page."""

from __future__ import annotations

import importlib
import io
import os
from collections.abc import Callable
from typing import Any

from tracedispatch.display.reports import view

_INK = "#010203"
"""Stands for the page's own colour."""
_SETTINGS = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    "savefig.transparent": True,
    "svg.hashsalt": "tracedispatch",
    "text.parse_math": False,
}


def drawing_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f'Pictures need {name}. In a clone of tracedispatch, run: pip install ".[notebook]"'
        ) from error


class Plot:
    """A plot, which a notebook shows as a picture and a terminal as the text of its `description`."""

    def __init__(self, draw: Callable[[Any], None], description: str) -> None:
        self._draw, self.description = draw, description

    def _write(self, to: Any, **options: Any) -> None:
        with drawing_library("matplotlib").rc_context(_SETTINGS):
            figure = drawing_library("matplotlib.figure").Figure(figsize=(7, 3.8), layout="constrained")
            self._draw(figure.subplots())
            figure.savefig(to, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the plot on a white background, in the format of the path's suffix: .png, .svg or .pdf."""
        self._write(path, transparent=False, dpi=150)

    def _repr_html_(self) -> str:
        self._write(out := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type")))
        svg = out.getvalue()
        return view(svg[svg.index("<svg") :].replace(_INK, "currentColor"))

    def __repr__(self) -> str:
        return self.description
