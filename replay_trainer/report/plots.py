"""The card's plots, as PNG bytes. The same report always gives the same bytes."""

import io
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from statistics import fmean

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from replay_trainer.report.continual import SequenceResult
from replay_trainer.report.findings import Findings, SliceResult
from replay_trainer.report.repair_display import candidate_name
from replay_trainer.report.text import UNITS, number, one_line

_COLOURS = {"pass": "#0072b2", "fail": "#d55e00", "inconclusive": "#e69f00", None: "#555555"}
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}


@contextmanager
def figure(width: float, height: float) -> Iterator[Figure]:
    """Yield a figure that is independent of the user's matplotlib settings and of pyplot's state."""
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(width, height), layout="constrained")


def png(fig: Figure) -> bytes:
    """Return a figure as PNG bytes, without the matplotlib version in its metadata."""
    file = io.BytesIO()
    fig.savefig(file, format="png", dpi=130, metadata={"Software": None})
    return file.getvalue()


def label(name: str) -> str:
    """Return a name shortened to fit in a plot."""
    return one_line(name if len(name) <= 40 else name[:39] + "…")


def _add_legend(fig: Figure, legend: Mapping[str, Artist]) -> None:
    fig.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=len(legend), frameon=False)


def _by_unit(report: Findings, targets: bool) -> dict[str, dict[str, SliceResult]]:
    """Return either the target slices or the other slices, by unit and then by name."""
    groups: dict[str, dict[str, SliceResult]] = {}
    for name, result in report.slices.items():
        if result.is_target == targets:
            groups.setdefault(result.unit, {})[name] = result
    return groups


def drops_plot(report: Findings) -> bytes | None:
    """Plot each slice's drop with its interval and budget. Targets are left out: their gains would dwarf the rest."""
    groups = _by_unit(report, targets=False)
    for unit, mean in report.overall.items():
        if len(groups.get(unit, ())) > 1 or mean.max_drop is not None:
            groups[unit].setdefault(f"overall_{unit}", mean)
    if not groups:
        return None
    heights = [len(results) + 1 for results in groups.values()]
    with figure(7, 0.27 * sum(heights) + 0.5 * len(groups) + 0.3) as fig:
        legend: dict[str, Artist] = {}
        panels = fig.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (unit, results) in zip(panels, groups.items(), strict=True):
            axes.axvline(0, color="#bbbbbb", linewidth=1)
            for y, result in enumerate(results.values()):
                colour = _COLOURS[result.verdict]
                if math.isfinite(result.high):
                    axes.plot([result.low, result.high], [y, y], color=colour, linewidth=2)
                (legend[result.verdict or "no verdict"],) = axes.plot(result.drop, y, "o", color=colour)
                if result.max_drop is not None:
                    (legend["budget"],) = axes.plot(result.max_drop, y, "k|", markersize=13, markeredgewidth=1.5)
            axes.set_yticks(range(len(results)), [label(name) for name in results])
            axes.set(
                ylim=(len(results) - 0.4, -0.6), xlabel=f"Drop in {UNITS[unit]}, with its 95% interval (right is worse)"
            )
        _add_legend(fig, legend)
        return png(fig)


def trade_off_plot(
    reports: Mapping[str, Findings], best: str | None, targets: Callable[..., list[SliceResult]]
) -> bytes:
    """Plot each model's overall drop against its target score, if there is a target, with one panel per unit.

    Args:
        reports: Each model's report, by name.
        best: The name of the model to circle.
        targets: Returns the target results of a report, which are averaged.
    """
    first = next(iter(reports.values()))
    first_targets = targets(first)
    if not first.overall:
        raise ValueError("Every slice is a target, so there is no forgetting to plot.")
    with figure(1.5 + 5.5 * len(first.overall), 4.2) as fig:
        legend: dict[str, Artist] = {}
        panels = fig.subplots(1, len(first.overall), squeeze=False, sharey=True)[0]
        for axes, unit in zip(panels, first.overall, strict=True):
            axes.axvline(0, color="#bbbbbb", linewidth=1)
            if first_targets:
                (legend["base"],) = axes.plot(0, fmean(result.base for result in first_targets), "s", color="black")
            for index, (name, report) in enumerate(reports.items()):
                mean = report.overall[unit]
                colour = _COLOURS[report.verdict]
                y = fmean(result.score for result in targets(report)) if first_targets else -index
                if math.isfinite(mean.high):
                    axes.plot([mean.low, mean.high], [y, y], color=colour, linewidth=1.5, alpha=0.6)
                (legend[report.verdict or "no verdict"],) = axes.plot(mean.drop, y, "o", color=colour)
                if name == best:
                    (legend["best"],) = axes.plot(mean.drop, y, "o", color="black", fillstyle="none", markersize=12)
                line = {"arrowstyle": "-", "linewidth": 0.5}  # Ties each label to its own point.
                place = {"xytext": (12, 14 if index % 2 else -20), "textcoords": "offset points", "fontsize": 8}
                axes.annotate(label(name), (mean.drop, y), arrowprops=line, **place)
            if (budget := first.overall[unit].max_drop) is not None:
                legend["budget"] = axes.axvline(budget, color="black", linestyle="--", linewidth=1)
            axes.set_xlabel(f"Overall drop in {UNITS[unit]}, with its 95% interval (right is worse)")
            axes.margins(0.1)
        if first_targets:
            panels[0].set_ylabel(f"Target, in {UNITS[first_targets[0].unit]} (up is better)")
            panels[0].yaxis.set_inverted(first_targets[0].unit != "accuracy")
        else:
            panels[0].set_yticks([])
        _add_legend(fig, legend)
        return png(fig)


def repair_plot(report: Findings) -> bytes | None:
    """Plot a repair's candidates: one line over the filter strengths, and one for each training run from its start."""
    if not report.repair or len(report.repair.candidates) < 2:
        return None
    candidates = report.repair.candidates
    filtered = sorted((point for point in candidates if not point["steps"]), key=lambda point: point["strength"])
    lines = [filtered]
    for previous, point in pairwise(candidates):
        if not point["steps"]:
            continue
        starts_new_run = not previous["steps"] or point["steps"] <= previous["steps"]
        if starts_new_run:
            lines.append([next(start for start in filtered if start["strength"] == point["strength"])])
        lines[-1].append(point)
    with figure(7, 4) as fig:
        axes = fig.subplots()
        legend = {}
        for index, line in reversed(list(enumerate(lines))):
            name, style = ("then trained, for so many steps", "s-C1") if index else ("filtered", "o-C0")
            forgetting = [point["forgetting"] for point in line]
            (legend[name],) = axes.plot(forgetting, [point["kept"] for point in line], style)
        for point in candidates:
            text = str(point["steps"] or candidate_name(point))
            offset = (-4, 7) if point["steps"] else (5, -11)
            axes.annotate(text, (point["forgetting"], point["kept"]), offset, textcoords="offset points", fontsize=8)
        best = candidates[report.repair.chosen]
        (legend["saved"],) = axes.plot(best["forgetting"], best["kept"], "ko", fillstyle="none", markersize=14)
        axes.axvline(0, color="#bbbbbb", linewidth=1)
        axes.set(xlabel="Forgetting on old rows (nats/token; left is better)", ylabel="Share of the tune's gain kept")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.margins(0.1)
        _add_legend(fig, legend)
        return png(fig)


def history_plot(report: Findings) -> bytes | None:
    """Plot each slice's drop, and each target's score, over training.

    Returns None for two measurements or fewer, which would show no more than `drops_plot`.
    """
    if len(report.history) <= 2:
        return None
    groups = [(unit, group, target) for target in (False, True) for unit, group in _by_unit(report, target).items()]
    steps = [entry["step"] for entry in report.history]
    with figure(7, 1.9 * len(groups) + 0.3) as fig:
        panels = fig.subplots(len(groups), squeeze=False, sharex=True)[:, 0]
        for axes, (unit, results, target) in zip(panels, groups, strict=True):
            lines = []
            for index, (name, result) in enumerate(results.items()):
                recorded = [entry["drops"][name] for entry in report.history]
                drops = [math.nan if drop is None else drop for drop in recorded]
                scores = [result.base + (-drop if unit == "accuracy" else drop) for drop in drops]
                lines += axes.plot(steps, scores if target else drops, marker="os^vD"[index % 5], markersize=4)
            names = [label(name) for name in results]
            budgets = {result.max_drop for result in results.values() if result.max_drop is not None}
            if len(budgets) == 1:
                lines.append(axes.axhline(budgets.pop(), color="black", linestyle="--", linewidth=1))
                names.append("budget")
            axes.legend(
                lines,
                names,
                loc="center left",
                bbox_to_anchor=(1, 0.5),
                frameon=False,
                fontsize=8,
                ncols=math.ceil(len(names) / 10),
            )
            axes.set_ylabel(f"{'Target' if target else 'Drop'} ({UNITS[unit]})")
        panels[-1].set_xlabel("Training step")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        return png(fig)


def selection_plot(report: Findings) -> bytes | None:
    """Plot what Replay on Demand chose.

    The panels show each source's share of rows over training, the mean score of new and of replay candidates, and
    each source's total share against its drop without replay.
    """
    selection = report.training.get("selection") if report.training else None
    if not selection or not selection["windows"]:
        return None
    windows, allocation, vulnerability = selection["windows"], selection["allocation"], selection["vulnerability"]
    steps = [window["step"] for window in windows]
    colours = [f"C{index % 10}" for index in range(len(allocation))]
    means = {"new": [window["rho_new"] for window in windows], "replay": [window["rho_replay"] for window in windows]}
    sides = [side for side in means if any(mean is not None for mean in means[side])]
    lower_panels = []
    if sides:
        lower_panels.append("scores")
    if vulnerability:
        lower_panels.append("vulnerability")
    layout = [["share"] * len(lower_panels), lower_panels] if lower_panels else [["share"]]
    with figure(7, 5.2 if lower_panels else 2.8) as fig:
        panels = fig.subplot_mosaic(layout)  # type: ignore[arg-type]
        axes = panels["share"]
        edges = [0, *steps]
        shares = [[window["shares"][name] for window in (*windows, windows[-1])] for name in allocation]
        areas = axes.stackplot(edges, shares, colors=colours, step="post")
        axes.legend(
            areas[::-1],
            [label(name) for name in allocation][::-1],
            loc="center left",
            bbox_to_anchor=(1, 0.5),
            frameon=False,
            fontsize=8,
        )
        axes.set(xlabel="Training step", ylabel="Replay's share of trained rows", xlim=(0, steps[-1]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if sides:
            axes = panels["scores"]
            axes.axhline(0, color="#bbbbbb", linewidth=1)
            for side, style in zip(sides[::-1], ("k--", "k-"), strict=False):
                axes.plot(steps, np.array(means[side], float), style, label=f"{side} candidates")
            axes.set(xlabel="Training step", ylabel="Mean ρ (nats/token)")
            axes.legend(frameon=False)
        if vulnerability:
            axes = panels["vulnerability"]
            for (name, share), colour in zip(allocation.items(), colours, strict=True):
                axes.plot(vulnerability.get(name, math.nan), share, "o", color=colour)
            axes.set(xlabel="Drop without replay (nats/token)", ylabel="Share of trained rows")
            axes.set_ylim(0, 1.15 * max(*allocation.values(), 0.01))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return png(fig)


def heat_map(result: SequenceResult) -> bytes:
    """Plot the score on each task after each task, beside plain fine-tuning on one colour scale. Brighter is better."""
    count = len(result.tasks)
    names = [label(task) for task in result.tasks]
    base_rows = [result.base] if result.base else []
    row_labels = ["base"] * len(base_rows) + [f"after {name}" for name in names]
    grids = {}
    for title, matrix in {"This model": result.matrix, "Plain fine-tuning": result.plain}.items():
        if matrix:
            padded = [[*row, *[None] * (count - len(row))] for row in base_rows + matrix]
            grids[title] = np.array(padded, dtype=float)
    values = np.concatenate(list(grids.values()))
    is_loss = result.unit != "accuracy"
    low, high = (np.nanmin(values), np.nanmax(values)) if is_loss else (0, 100)
    cell_size = min(0.6, 9 / count)
    with figure(2.6 + len(grids) * (0.4 + cell_size * count), 1.4 + 0.7 * cell_size * len(row_labels)) as fig:
        panels = fig.subplots(1, len(grids), squeeze=False, sharey=True)[0]
        for axes, (title, grid) in zip(panels, grids.items(), strict=True):
            image = axes.imshow(grid, "viridis_r" if is_loss else "viridis", vmin=low, vmax=high, aspect="auto")
            labelled_cells = np.argwhere(np.isfinite(grid)) if count <= 15 else ()
            for row, column in labelled_cells:
                is_bright = (image.norm(grid[row, column]) > 0.5) != is_loss
                text = number(grid[row, column], result.unit)
                weight = "bold" if row - len(base_rows) == column else None
                axes.text(column, row, text, ha="center", va="center", color="k" if is_bright else "w", weight=weight)
            axes.set_xticks(range(count), names, rotation=30, ha="right")
            axes.set_yticks(range(len(row_labels)), row_labels)
            axes.set(title=title, xlabel="Scored on")
        fig.colorbar(image, ax=panels, label=UNITS[result.unit])
        return png(fig)
