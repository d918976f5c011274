"""Draws runs. Importing this needs the `plot` extra."""

import functools
import io
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, style, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from distdispatch import atomic
from distdispatch.text import printable
from distdispatch.training.reporting.curves import Curves, Series

_logger = logging.getLogger("distdispatch")

_COLOURS = [f"C{index}" for index in range(10)]  # More entries than these are drawn as a crowd.
_MOST_ENTRIES_WITH_PAIRS = 4
_MOST_VALIDATION_PANELS = 4
_MOST_NAMES_ON_AN_AXIS = 80
_MOST_POINTS = 400
_LONGEST_LABEL = 32
_STYLE = {
    "font.size": 9,
    "legend.fontsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",  # The viewer then finds a font for any name.
}

Panel = Callable[[Axes, Curves], None]


def save(runs: Mapping[str, Curves], path: Path) -> None:
    """Writes the picture, whole or not at all, in the format of the path's suffix.

    Raises:
        ValueError: No run has logged a step.
    """
    picture = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        draw(runs).savefig(picture, format=path.suffix[1:].lower(), dpi=110)
    atomic.write_bytes(path, picture.getvalue())
    if path.suffix.lower() != ".svg" and any("missing from" in str(w.message) for w in caught):
        _logger.warning("The font lacks some letters of the names. A .svg file shows them all.")


def draw(runs: Mapping[str, Curves]) -> Figure:
    """Returns a figure with one run's panels in two columns, or with a column for each run."""
    names = list(dict.fromkeys(name for run in runs.values() for name in run.counts))
    if not names:
        raise ValueError("There is nothing to draw: no step has been logged yet.")
    everyone = list(runs.values())
    curves, shares = _curve_panels(everyone, names), _share_panels(everyone, names)
    # A map of many entries needs a line of text for each, so it gets taller rows of its own.
    blocks = (
        [(curves | shares, 2.8)] if len(names) <= len(_COLOURS) else [(curves, 2.8), (shares, 6)]
    )
    columns = max(len(runs), 2)
    heights = [height * math.ceil(len(panels) * len(runs) / columns) for panels, height in blocks]
    figure = Figure((5.6 * columns, sum(heights) + 0.3), layout="constrained")
    parts = figure.subfigures(len(blocks), height_ratios=heights, squeeze=False).ravel()
    for part, (panels, _) in zip(parts, blocks, strict=True):
        _draw_block(part, panels, runs, columns)
    if len(runs) == 1:
        figure.suptitle(_label(next(iter(runs)), longest=100), fontweight="bold")
    return figure


def _draw_block(
    part: SubFigure, panels: Mapping[str, Panel], runs: Mapping[str, Curves], columns: int
) -> None:
    cells = list(itertools.product(panels, runs))
    grid = part.add_gridspec(math.ceil(len(cells) / columns), min(columns, len(cells)))
    first: dict[str, Axes] = {}
    for place, (title, name) in enumerate(cells):
        axes = part.add_subplot(grid[place], sharex=first.get(title), sharey=first.get(title))
        first.setdefault(title, axes)
        axes.set_title(_label(title), loc="left")
        if len(runs) > 1:
            axes.set_title(_label(name), loc="right", fontweight="bold")
        panels[title](axes, runs[name])


def _curve_panels(runs: Sequence[Curves], names: list[str]) -> dict[str, Panel]:
    colours = dict(zip(_named_entries(runs, names), _COLOURS, strict=False))

    def by_entry(select: Callable[[Curves], Mapping[str, Series]], is_loss: bool) -> Panel:
        values = np.array([v for run in runs for s in select(run).values() for v in s.values()])
        values = values[np.isfinite(values)]
        is_log = is_loss and len(values) > 0 and 0 < values.min() < values.max() / 20

        def panel(axes: Axes, run: Curves) -> None:
            _draw_entries(axes, select(run), colours)
            _mark_steps(axes, run)
            if is_log:
                axes.set_yscale("log")

        return panel

    panels = {"Training loss": by_entry(lambda run: run.losses, is_loss=True)}
    metrics = dict.fromkeys(metric for run in runs for metric in run.validation)
    for metric in itertools.islice(metrics, _MOST_VALIDATION_PANELS):
        select = functools.partial(_validation, metric)
        panels[f"Validation {metric}"] = by_entry(select, is_loss=metric == "loss")
    return panels


def _share_panels(runs: Sequence[Curves], names: list[str]) -> dict[str, Panel]:
    mix = _draw_mix if len(names) <= len(_COLOURS) else _draw_mix_as_map
    panels: dict[str, Panel] = {"Mix": functools.partial(mix, names=names)}
    if any(run.cosines for run in runs):
        cosines = _draw_pairs if len(names) <= _MOST_ENTRIES_WITH_PAIRS else _draw_pairs_as_map
        panels["Cosines between gradients"] = functools.partial(cosines, names=names)
    return panels


def _named_entries(runs: Sequence[Curves], names: list[str]) -> list[str]:
    """In a crowd, only the entries whose losses end highest and lowest get a colour and a name."""
    if len(names) <= len(_COLOURS):
        return names
    ends = {name: series[max(series)] for run in runs for name, series in run.losses.items()}
    ranked = sorted(ends, key=lambda name: -math.inf if math.isnan(ends[name]) else -ends[name])
    return list(dict.fromkeys(ranked[:2] + ranked[-2:]))


def _validation(metric: str, run: Curves) -> dict[str, Series]:
    return run.validation.get(metric, {})


def _draw_entries(axes: Axes, curves: Mapping[str, Series], colours: Mapping[str, str]) -> None:
    legend = [(_line(axes, curves[n], colour), n) for n, colour in colours.items() if n in curves]
    others = [_line(axes, s, None) for name, s in curves.items() if name not in colours]
    _legend(axes, legend + [(line, f"{len(others):,} others") for line in others[:1]])


def _draw_mix(axes: Axes, run: Curves, names: list[str]) -> None:
    legend: list[tuple[Artist, str]] = []
    if run.counts:
        edges, actual, planned = run.mix(most_spans=40)
        for name, share, top in zip(run.counts, actual, actual.cumsum(axis=0), strict=True):
            colour = _COLOURS[names.index(name)]
            band = axes.stairs(top, edges, baseline=top - share, fill=True, color=colour, alpha=0.7)
            legend.insert(0, (band, name))
        borders = [
            axes.stairs(top, edges, baseline=None, color="black", linestyle=":")
            for top in planned.cumsum(axis=0)[:-1]
            if np.isfinite(top).any()
        ]
        legend += [(border, "planned") for border in borders[:1]]
    axes.set(ylim=(0, 1), ylabel="share of picks")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    _label_steps(axes)
    _legend(axes, legend)


def _draw_mix_as_map(axes: Axes, run: Curves, names: list[str]) -> None:
    if run.counts:
        edges, actual, _ = run.mix(most_spans=40)
        shares = np.full((len(names), actual.shape[1]), np.nan)
        shares[[names.index(name) for name in run.counts]] = actual
        rows = np.arange(len(names) + 1) - 0.5
        mesh = axes.pcolormesh(edges, rows, shares, cmap="Blues", vmin=0, rasterized=True)
        percent = ticker.PercentFormatter(1)
        axes.figure.colorbar(mesh, ax=axes, label="share of picks", format=percent, aspect=40)
    _name_rows(axes, names)
    _label_steps(axes)


def _draw_pairs(axes: Axes, run: Curves, names: list[str]) -> None:
    pairs = zip(itertools.combinations(names, 2), colormaps["Dark2"](range(8)), strict=False)
    legend = [
        (_line(axes, series, tuple(colour)), f"{one} · {other}")
        for (one, other), colour in pairs
        if (series := run.cosines.get((min(one, other), max(one, other))))
    ]
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set_ylabel("below 0, they pull apart")
    _label_steps(axes)
    _legend(axes, legend)


def _draw_pairs_as_map(axes: Axes, run: Curves, names: list[str]) -> None:
    place = {name: index for index, name in enumerate(names)}
    means = np.full((len(names), len(names)), np.nan)
    for (one, other), series in run.cosines.items():
        mean = np.mean(list(series.values()))
        means[place[one], place[other]] = means[place[other], place[one]] = mean
    reach = np.abs(np.nan_to_num(means)).max() or 1
    colours = colormaps["RdBu"].with_extremes(bad="0.8")
    image = axes.imshow(means, colours, vmin=-reach, vmax=reach, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label="mean cosine (grey: never in one step)", aspect=40)
    _name_rows(axes, names)
    if len(names) <= len(_COLOURS):
        axes.set_xticks(range(len(names)), map(_label, names), rotation=45, ha="right")
    else:
        axes.set(xticks=[], xlabel="entries, in the same order")


def _line(axes: Axes, series: Series, colour: str | tuple[float, ...] | None) -> Artist:
    """Draws a long series as the means of its parts, and one without a colour in the background."""
    points = np.array(list(series.items()), float)
    if len(points) > _MOST_POINTS:
        points = np.array([part.mean(axis=0) for part in np.array_split(points, _MOST_POINTS)])
    marker = "." if len(points) <= 25 else ""
    if colour is None:
        return axes.plot(*points.T, color="0.75", linewidth=0.6, marker=marker, ms=2, zorder=1)[0]
    return axes.plot(*points.T, color=colour, linewidth=1.3, marker=marker)[0]


def _mark_steps(axes: Axes, run: Curves) -> None:
    _label_steps(axes)
    axes.grid(alpha=0.25)
    if run.best_step is not None:
        axes.axvline(run.best_step, color="0.3", linestyle="--", linewidth=0.8)
        axes.set_xlabel(f"step (dashed: the best, {run.best_step:,})")


def _label_steps(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _name_rows(axes: Axes, names: list[str]) -> None:
    every = math.ceil(len(names) / _MOST_NAMES_ON_AN_AXIS)
    size = 8 if len(names) <= 32 else 5.5
    axes.set_yticks(range(0, len(names), every), map(_label, names[::every]), fontsize=size)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _legend(axes: Axes, items: Sequence[tuple[Artist, str]]) -> None:
    if items:
        handles, labels = [handle for handle, _ in items], [_label(text) for _, text in items]
        axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """Returns a user's name, shortened in the middle. Matplotlib would read `$` as mathematics."""
    text = printable(text)
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
    return text.replace("$", r"\$")
