"""Summary classes for agents: YARR's where it is installed, since its log writer dispatches on them."""

from dataclasses import dataclass
from typing import Any

__all__ = ["HistogramSummary", "ImageSummary", "ScalarSummary"]

try:
    # The unrelated `yarr` on PyPI has no such module, so it counts as absent.
    from yarr.agents.agent import HistogramSummary, ImageSummary, ScalarSummary
except ImportError:

    @dataclass
    class Summary:
        name: str
        value: Any

    class ScalarSummary(Summary):  # type: ignore[no-redef]
        """One number."""

    class HistogramSummary(Summary):  # type: ignore[no-redef]
        """A tensor whose values are binned."""

    class ImageSummary(Summary):  # type: ignore[no-redef]
        """A batch of images."""
