"""Creates Matplotlib figures in the report's style, and renders them as SVG and PDF."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import matplotlib.figure
import matplotlib.style
from matplotlib import font_manager, patheffects
from matplotlib.backends.backend_pdf import FigureCanvasPdf
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.text import Text

from everlearn.experiments.reports.figure import Figure

PIXELS_PER_INCH = 96
POINTS_PER_INCH = 72
_DEFAULT_FONT = "DejaVu Sans"
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # Text stays text, in any script that the reader has a font for.
    "svg.hashsalt": "everlearn",
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


@contextmanager
def create_canvas(width: float, height: float) -> Iterator[matplotlib.figure.Figure]:
    """Yield an empty figure of this size in inches, whose display unit is the point."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The reader's fonts draw them.
        yield matplotlib.figure.Figure((width, height), dpi=POINTS_PER_INCH)


def render_canvas(title: str, canvas: matplotlib.figure.Figure) -> Figure:
    """Render a figure inside `create_canvas`. The files contain no date."""
    file = io.StringIO()
    backend: Any = FigureCanvasSVG(canvas)
    backend.print_svg(file, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    svg, width = file.getvalue(), round(canvas.get_figwidth() * PIXELS_PER_INCH)
    return Figure(title, svg, _render_pdf(canvas, set(svg)), width)


def _render_pdf(canvas: matplotlib.figure.Figure, characters: set[str]) -> bytes:
    """Draw text as outlines: publishers reject Type 3 fonts, and embedding TrueType is slow."""
    families = {_find_font_family(character) for character in characters if not character.isascii()}
    for text in canvas.findobj(Text):
        text.set_fontfamily([_DEFAULT_FONT, *sorted(families - {_DEFAULT_FONT})])
        text.set_path_effects([patheffects.Normal()])
    file = io.BytesIO()
    backend: Any = FigureCanvasPdf(canvas)
    backend.print_pdf(file, metadata=dict.fromkeys(["CreationDate", "Creator", "Producer"]))
    return file.getvalue()


@cache
def _find_font_family(character: str) -> str:
    """Return the first installed family that has `character`, starting with the default."""
    fonts = sorted(
        font_manager.fontManager.ttflist, key=lambda f: (f.name != _DEFAULT_FONT, f.name)
    )
    for font in fonts:
        # Last Resort has a placeholder for every character.
        if font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name:
            with suppress(OSError, RuntimeError):  # The font list is cached, and may be stale.
                if font_manager.get_font(font.fname).get_char_index(ord(character)):
                    return font.name
    return _DEFAULT_FONT
