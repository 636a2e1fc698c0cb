"""Drawing pieces that every plot is made of. Names and levels are never read as mathtext."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from npreg.common import Floats, Ints

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_PANELS = 36
MOST_MARKS = 4000
_MOST_TICKS = 12
_ROWS_PER_BIN = 30  # of residuals, so that a bin's mean is more than noise
_MOST_BINS = 20
COLOURS = ("#1f4e79", "#b5442e", "#2e7d5b", "#8a6d1d", "#6a4c93", "#4d4d4d")
_DASHES = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
_MARKERS = "osD^v"


@dataclass(frozen=True)
class Panel:
    """The numbers behind one panel, how to draw them, and its labels."""

    name: str
    frame: pd.DataFrame
    draw: Callable[[Axes], object]
    xlabel: str
    ylabel: str
    note: str = ""
    share_y: bool = False


def panel_grid(count: int, ax: Any = None) -> list[Axes]:
    """The caller's axes, or a new figure's."""
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) < count:
            raise ValueError(
                f"This plot has {count} panels, but ax holds {len(axes)}. Pass {count} axes, or "
                "choose panels with terms=."
            )
        return axes[:count]
    import matplotlib.pyplot as plt

    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (5.2, 3.7) if count == 1 else (3.3 * columns + 0.4, 3.1 * rows)
    figure = plt.figure(figsize=size, layout="constrained")
    return [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def draw_panels(panels: Sequence[Panel], ax: Any = None) -> Figure:
    axes = panel_grid(len(panels), ax)
    for panel, each in zip(panels, axes, strict=True):
        panel.draw(each)
        label(each, panel.xlabel, panel.ylabel, panel.note)
    shared = [each for panel, each in zip(panels, axes, strict=True) if panel.share_y]
    limits = [limit for each in shared for limit in each.get_ylim()]
    for each in shared:
        each.set_ylim(min(limits), max(limits))
    return figure_of(axes[0])


def figure_of(ax: Axes) -> Figure:
    figure: Any = ax.figure
    return figure.figure  # the whole figure, even for axes in a subfigure


def label(ax: Axes, xlabel: str, ylabel: str, note: str = "") -> None:
    """Name the axes, and put a note, such as what is held fixed, above them."""
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    if note:
        width = int(15 * ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi)
        text = textwrap.fill(note, max(width, 30), max_lines=4, placeholder=" ...")
        ax.set_title(text, loc="left", fontsize=8, color="0.3", parse_math=False)


def legend(ax: Axes) -> None:
    for text in ax.legend(frameon=False, fontsize="small").get_texts():
        text.set_parse_math(False)


def level_ticks(ax: Axes, levels: Sequence[object], axis: str = "x") -> None:
    """Label the positions 0, 1, ... with levels: a dozen of them, if there are more."""
    places = range(0, len(levels), math.ceil(len(levels) / _MOST_TICKS))
    names = [str(levels[k]) for k in places]
    crowded = axis == "x" and len(names) * max(map(len, names)) > 28
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    getattr(ax, f"set_{axis}ticks")(places, names, parse_math=False, **slant)
    getattr(ax, f"set_{axis}lim")(-0.5, len(levels) - 0.5)


def thinned(count: int, most: int = MOST_MARKS) -> Ints:
    """The numbers of the rows to draw: all, or a fixed random sample."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def jittered(codes: Floats, width: float = 0.15) -> Floats:
    return codes + np.random.default_rng(0).uniform(-width, width, len(codes))


def scatter(ax: Axes, x: Floats, y: Floats) -> None:
    rows = thinned(len(x))
    alpha = float(np.clip(15 / np.sqrt(len(rows) + 1), 0.25, 0.7))
    ax.scatter(x[rows], y[rows], s=9, color="0.5", alpha=alpha, linewidths=0, zorder=1)


def rug(ax: Axes, x: Floats) -> None:
    """Tick marks along the bottom, darker where values repeat. They never widen the axes."""
    limits, marks = ax.get_xlim(), x[thinned(len(x), 1000)]
    ax.vlines(marks, 0, 0.03, "0.2", transform=ax.get_xaxis_transform(), alpha=0.25, linewidth=0.6)
    ax.set_xlim(limits)


def curves(ax: Axes, x: Floats, frames: Mapping[str, pd.DataFrame]) -> None:
    """Each `summary_frame` as a line, dotted where extrapolated, in its band."""
    for k, (name, frame) in enumerate(frames.items()):
        colour, (mean, lower, upper) = COLOURS[k % len(COLOURS)], _estimates(frame)
        ax.fill_between(x, lower, upper, color=colour, alpha=0.2, linewidth=0, zorder=2)
        supported = np.where(frame["extrapolated"], np.nan, mean)
        style = _DASHES[k % len(_DASHES)]
        ax.plot(x, supported, color=colour, linewidth=1.6, linestyle=style, label=name, zorder=3)
        if frame["extrapolated"].any():
            ax.plot(x, mean, color=colour, linewidth=1, linestyle=":", zorder=3)
    _finish(ax, frames)


def level_points(ax: Axes, levels: Sequence[object], frames: Mapping[str, pd.DataFrame]) -> None:
    """Each `summary_frame` as a point and an error bar for each level."""
    for k, (name, frame) in enumerate(frames.items()):
        colour, (mean, lower, upper) = COLOURS[k % len(COLOURS)], _estimates(frame)
        x = np.arange(len(levels)) + 0.5 * (k - (len(frames) - 1) / 2) / len(frames)
        # A bias-corrected interval need not be centred on the estimate, nor even hold it.
        middle, half = (lower + upper) / 2, (upper - lower) / 2
        ax.errorbar(x, middle, half, fmt="none", color=colour, linewidth=1.1, capsize=3)
        ax.plot(x, mean, _MARKERS[k % len(_MARKERS)], color=colour, markersize=4.5, label=name)
    level_ticks(ax, levels)
    _finish(ax, frames)


def _estimates(frame: pd.DataFrame) -> Floats:
    return frame[["mean", "mean_ci_lower", "mean_ci_upper"]].to_numpy(float).T


def _finish(ax: Axes, frames: Mapping[str, pd.DataFrame]) -> None:
    """Add a legend, and let a band that flares where data are thin run off the panel."""
    if len(frames) > 1:
        legend(ax)
    mean, lower, upper = np.hstack([_estimates(frame) for frame in frames.values()])
    if not np.isfinite(upper - lower).any():
        return
    room = max(1.2 * np.nanmedian(upper - lower), (np.nanmax(mean) - np.nanmin(mean)) / 2)
    low = max(np.nanmin([lower, mean]), np.nanmin(mean) - room)
    high = min(np.nanmax([upper, mean]), np.nanmax(mean) + room)
    if high - low > 1e-9 * abs(high):
        ax.dataLim.intervaly = low, high
        ax.autoscale_view()


def contour(ax: Axes, x: Floats, y: Floats, values: Floats, name: str) -> None:
    """Filled contours of values[y, x], blank where they are NaN, with a colour bar."""
    filled = ax.contourf(x, y, np.ma.masked_invalid(values), 12, cmap="viridis")
    ax.contour(filled, colors="white", linewidths=0.4, linestyles="solid")
    ax.figure.colorbar(filled, ax=ax).set_label(name, parse_math=False)


def reference_line(ax: Axes, height: float = 0.0) -> None:
    ax.axhline(height, color="0.6", linewidth=0.8, linestyle="--", zorder=0)


def criterion_curve(ax: Axes, x: Floats, y: Floats, chosen: float, logarithmic: bool) -> None:
    """A criterion against one bandwidth, with the chosen one marked if it is in view."""
    ax.plot(x, y, color=COLOURS[0], linewidth=1.6)
    ax.plot(x[x == chosen], y[x == chosen], "o", color=COLOURS[1], markersize=5)
    ax.ticklabel_format(axis="y", useOffset=False)
    if logarithmic:
        ax.set_xscale("log")
        ticks = [float(f"{tick:.2g}") for tick in np.geomspace(x[0], x[-1], 9)[1::2]]
        ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        ax.minorticks_off()


def residual_cloud(ax: Axes, x: Floats, residuals: Floats, levels: Sequence[object] = ()) -> None:
    """Residuals, with their means over all rows in each level or in up to twenty equal bins."""
    scatter(ax, jittered(x) if levels else x, residuals)
    shares = np.linspace(
        0, 1, int(np.clip(len(x) // _ROWS_PER_BIN, 2, _MOST_BINS)), endpoint=False
    )[1:]
    bins = x if levels else np.searchsorted(np.quantile(x, shares), x)
    means = pd.DataFrame({"x": x, "y": residuals}).groupby(bins).mean()
    ax.plot(means["x"], means["y"], "o" if levels else "o-", color=COLOURS[0], markersize=3.5)
    reference_line(ax)
    if levels:
        level_ticks(ax, levels)


def quantile_plot(ax: Axes, expected: Floats, observed: Floats) -> None:
    """Sorted values against normal quantiles, and the line through their quartiles."""
    steps = np.searchsorted(expected, np.linspace(expected[0], expected[-1], MOST_MARKS))
    rows = np.unique(steps)  # thins the middle and keeps the tails
    ax.scatter(expected[rows], observed[rows], s=9, color=COLOURS[0], alpha=0.6, linewidths=0)
    low, high = np.quantile(observed, [0.25, 0.75])
    ax.axline((ndtri(0.25), low), (ndtri(0.75), high), color="0.6", linewidth=0.8, linestyle="--")
