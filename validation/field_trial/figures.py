"""Contact sheets: every fit of one estimator, side by side."""

import numpy as np
from matplotlib.figure import Figure

ROWS, COLUMNS = 6, 6
BINS = 50
DATA_COLOUR = "0.7"
TALLEST_CURVE = 2.5  # times the histogram's height; a taller spike is cut off
SCATTER_MARGIN = 0.25  # of the outcome's range; a curve that strays farther is cut off


def draw_sheets(records, folder):
    """Write ESTIMATOR-PAGE.png for each estimator whose records have sketches."""
    folder.mkdir(parents=True, exist_ok=True)
    by_estimator = {}
    for record in records:
        if record.sketch is not None:
            by_estimator.setdefault(record.estimator, []).append(record)
    for estimator, sketched in by_estimator.items():
        for page, start in enumerate(range(0, len(sketched), ROWS * COLUMNS), start=1):
            sheet = _sheet(estimator, sketched[start : start + ROWS * COLUMNS])
            sheet.savefig(folder / f"{estimator}-{page}.png", dpi=100)


def _sheet(title, records):
    rows = int(np.ceil(len(records) / COLUMNS))
    figure = Figure(figsize=(3 * COLUMNS, 2.1 * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    for position, record in enumerate(records, start=1):
        _panel(figure.add_subplot(rows, COLUMNS, position), record)
    return figure


def _panel(axes, record):
    sketch = record.sketch
    BACKDROPS[sketch.backdrop](axes, sketch)
    axes.plot(sketch.points, sketch.curves, linewidth=1)
    title = f"{record.case.name}: {record.variable}"
    if record.flags:
        title += f" ({', '.join(record.kinds)})"
    axes.set_title(title, fontsize=9, color="firebrick" if record.flags else "black")
    axes.tick_params(labelsize=7)


def _histogram(axes, sketch):
    counts, edges = np.histogram(sketch.x, BINS, range=sketch.points[[0, -1]])
    heights = counts / (len(sketch.x) * np.diff(edges))
    axes.stairs(heights, edges, fill=True, color=DATA_COLOUR)
    tallest = np.fmin(sketch.curves.max(), TALLEST_CURVE * heights.max())
    axes.set_ylim(0, 1.05 * max(tallest, heights.max()))


def _ecdf(axes, sketch):
    axes.ecdf(sketch.x, color=DATA_COLOUR, linewidth=3)
    axes.set_xlim(sketch.points[[0, -1]])


def _scatter(axes, sketch):
    axes.plot(sketch.x, sketch.y, ".", color=DATA_COLOUR, markersize=2)
    margin = SCATTER_MARGIN * np.ptp(sketch.y)
    axes.set_ylim(sketch.y.min() - margin, sketch.y.max() + margin)


BACKDROPS = {"histogram": _histogram, "ecdf": _ecdf, "scatter": _scatter}
