"""A rendered figure, and the colour palette of all figures."""

from base64 import b64encode
from typing import NamedTuple

_COLORS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
    "#6a3d9a", "#7f7f00", "#8c564b", "#222222", "#b2182b", "#17a5a5",
)  # fmt: skip


class Figure(NamedTuple):
    """An image as SVG and PDF, with a title that is also its alt text."""

    title: str
    svg: str
    pdf: bytes
    width: int
    """In CSS pixels, at which its text has the intended size."""

    @property
    def data_url(self) -> str:
        """The image as a URL that can be embedded in a page."""
        return f"data:image/svg+xml;base64,{b64encode(self.svg.encode()).decode()}"


def get_color(index: int) -> str:
    """Return a palette colour. The first six are distinct to colour-blind readers."""
    return _COLORS[index % len(_COLORS)]
