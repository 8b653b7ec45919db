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
    """Independent of the user's matplotlib settings and of pyplot's state."""
    with matplotlib.style.context(["default", _STYLE]):
        yield Figure(figsize=(width, height), layout="constrained")


def png(drawn: Figure) -> bytes:
    file = io.BytesIO()
    drawn.savefig(file, format="png", dpi=130, metadata={"Software": None})
    return file.getvalue()


def label(name: str) -> str:
    return one_line(name if len(name) <= 40 else name[:39] + "…")


def _by_unit(report: Findings, targets: bool) -> dict[str, dict[str, SliceResult]]:
    groups: dict[str, dict[str, SliceResult]] = {}
    for name, result in report.slices.items():
        if result.is_target == targets:
            groups.setdefault(result.unit, {})[name] = result
    return groups


def drops_plot(report: Findings) -> bytes | None:
    """Each slice's drop with its interval and budget. A target's gain would dwarf them, so it is left out."""
    groups = _by_unit(report, targets=False)
    for unit, mean in report.overall.items():
        if len(groups.get(unit, ())) > 1 or mean.max_drop is not None:
            groups[unit].setdefault(f"overall_{unit}", mean)
    if not groups:
        return None
    heights = [len(results) + 1 for results in groups.values()]
    with figure(7, 0.27 * sum(heights) + 0.5 * len(groups) + 0.3) as drawn:
        legend: dict[str, Artist] = {}
        panels = drawn.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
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
        drawn.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=len(legend), frameon=False)
        return png(drawn)


def trade_off_plot(
    reports: Mapping[str, Findings], best: str | None, targets: Callable[..., list[SliceResult]]
) -> bytes:
    """For each unit, every model's overall drop with its interval, against its target if there is one."""
    first = next(iter(reports.values()))
    aims = targets(first)
    if not first.overall:
        raise ValueError("Every slice is a target, so there is no forgetting to plot.")
    with figure(1.5 + 5.5 * len(first.overall), 4.2) as drawn:
        legend: dict[str, Artist] = {}
        panels = drawn.subplots(1, len(first.overall), squeeze=False, sharey=True)[0]
        for axes, unit in zip(panels, first.overall, strict=True):
            axes.axvline(0, color="#bbbbbb", linewidth=1)
            if aims:
                (legend["base"],) = axes.plot(0, fmean(found.base for found in aims), "s", color="black")
            for index, (name, report) in enumerate(reports.items()):
                mean, colour = report.overall[unit], _COLOURS[report.verdict]
                y = fmean(found.score for found in targets(report)) if aims else -index
                if math.isfinite(mean.high):
                    axes.plot([mean.low, mean.high], [y, y], color=colour, linewidth=1.5, alpha=0.6)
                (legend[report.verdict or "no verdict"],) = axes.plot(mean.drop, y, "o", color=colour)
                if name == best:
                    (legend["best"],) = axes.plot(mean.drop, y, "o", color="black", fillstyle="none", markersize=12)
                line = {"arrowstyle": "-", "linewidth": 0.5}  # Or a name may seem to be its neighbour's.
                place = {"xytext": (12, 14 if index % 2 else -20), "textcoords": "offset points", "fontsize": 8}
                axes.annotate(label(name), (mean.drop, y), arrowprops=line, **place)
            if (budget := first.overall[unit].max_drop) is not None:
                legend["budget"] = axes.axvline(budget, color="black", linestyle="--", linewidth=1)
            axes.set_xlabel(f"Overall drop in {UNITS[unit]}, with its 95% interval (right is worse)")
            axes.margins(0.1)
        if aims:
            panels[0].set_ylabel(f"Target, in {UNITS[aims[0].unit]} (up is better)")
            panels[0].yaxis.set_inverted(aims[0].unit != "accuracy")
        else:
            panels[0].set_yticks([])
        drawn.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=len(legend), frameon=False)
        return png(drawn)


def repair_plot(report: Findings) -> bytes | None:
    """The filter's curve from the tuned model, and a line for each training from where it began."""
    if not report.repair or len(found := report.repair.candidates) < 2:
        return None
    filtered = sorted((one for one in found if not one["steps"]), key=lambda one: one["strength"])
    lines = [filtered]
    for before, one in pairwise(found):
        if one["steps"] and (one["steps"] <= before["steps"] or not before["steps"]):
            lines.append([next(start for start in filtered if start["strength"] == one["strength"])])
        lines[-1] += [one] * bool(one["steps"])
    with figure(7, 4) as drawn:
        axes, legend = drawn.subplots(), {}
        for index, line in reversed(list(enumerate(lines))):
            name, style = ("then trained", "s-C1") if index else ("filtered", "o-C0")
            (legend[name],) = axes.plot([one["forgetting"] for one in line], [one["kept"] for one in line], style)
        for one in found:
            text, offset = str(one["steps"] or candidate_name(one)), (-4, 7) if one["steps"] else (5, -11)
            axes.annotate(text, (one["forgetting"], one["kept"]), offset, textcoords="offset points", fontsize=8)
        best = found[report.repair.chosen]
        (legend["saved"],) = axes.plot(best["forgetting"], best["kept"], "ko", fillstyle="none", markersize=14)
        axes.axvline(0, color="#bbbbbb", linewidth=1)
        axes.set(xlabel="Forgetting on old rows (nats/token; left is better)", ylabel="Share of the tune's gain kept")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.margins(0.1)
        names = [f"{name}, for so many steps" if name == "then trained" else name for name in legend]
        drawn.legend(legend.values(), names, loc="outside upper right", ncols=len(legend), frameon=False)
        return png(drawn)


def history_plot(report: Findings) -> bytes | None:
    """Each slice along training: drops, and targets' own scores. Two points say no more than the drops do."""
    if len(report.history) <= 2:
        return None
    groups = [(unit, found, target) for target in (False, True) for unit, found in _by_unit(report, target).items()]
    steps = [entry["step"] for entry in report.history]
    with figure(7, 1.9 * len(groups) + 0.3) as drawn:
        panels = drawn.subplots(len(groups), squeeze=False, sharex=True)[:, 0]
        for axes, (unit, results, target) in zip(panels, groups, strict=True):
            lines = []
            for index, (name, result) in enumerate(results.items()):
                drops = [math.nan if (drop := entry["drops"][name]) is None else drop for entry in report.history]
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
        return png(drawn)


def selection_plot(report: Findings) -> bytes | None:
    """Replay's share along training by source, the mean score on each side, and each source's share by its need."""
    selection = report.training.get("selection") if report.training else None
    if not selection or not selection["windows"]:
        return None
    windows, allocation, vulnerability = selection["windows"], selection["allocation"], selection["vulnerability"]
    steps, colours = [window["step"] for window in windows], [f"C{index % 10}" for index in range(len(allocation))]
    means = {"new": [one["rho_new"] for one in windows], "replay": [one["rho_replay"] for one in windows]}
    sides = [side for side in means if any(mean is not None for mean in means[side])]
    lower = ["scores"] * bool(sides) + ["need"] * bool(vulnerability)
    with figure(7, 5.2 if lower else 2.8) as drawn:
        panels = drawn.subplot_mosaic([["share"] * len(lower), lower] if lower else [["share"]])  # type: ignore[list-item]
        axes, edges = panels["share"], [0, *steps]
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
            axes = panels["need"]
            for (name, share), colour in zip(allocation.items(), colours, strict=True):
                axes.plot(vulnerability.get(name, math.nan), share, "o", color=colour)
            axes.set(xlabel="Drop without replay (nats/token)", ylabel="Share of trained rows")
            axes.set_ylim(0, 1.15 * max(*allocation.values(), 0.01))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        return png(drawn)


def heat_map(result: SequenceResult) -> bytes:
    """Plain fine-tuning stands beside it, in the same colours. Brighter is better."""
    count, names = len(result.tasks), [label(task) for task in result.tasks]
    first, titles = [result.base] if result.base else [], ["base"] * bool(result.base) + [f"after {n}" for n in names]
    grids = {
        title: np.array([[*row, *[None] * (count - len(row))] for row in first + matrix], dtype=float)
        for title, matrix in {"This model": result.matrix, "Plain fine-tuning": result.plain}.items()
        if matrix
    }
    values, is_loss = np.concatenate(list(grids.values())), result.unit != "accuracy"
    low, high = (np.nanmin(values), np.nanmax(values)) if is_loss else (0, 100)
    side = min(0.6, 9 / count)
    with figure(2.6 + len(grids) * (0.4 + side * count), 1.4 + 0.7 * side * len(titles)) as drawn:
        panels = drawn.subplots(1, len(grids), squeeze=False, sharey=True)[0]
        for axes, (title, grid) in zip(panels, grids.items(), strict=True):
            image = axes.imshow(grid, "viridis_r" if is_loss else "viridis", vmin=low, vmax=high, aspect="auto")
            for row, column in np.argwhere(np.isfinite(grid)) if count <= 15 else ():
                is_bright = (image.norm(grid[row, column]) > 0.5) != is_loss
                text, weight = number(grid[row, column], result.unit), "bold" if row - len(first) == column else None
                axes.text(column, row, text, ha="center", va="center", color="k" if is_bright else "w", weight=weight)
            axes.set_xticks(range(count), names, rotation=30, ha="right")
            axes.set_yticks(range(len(titles)), titles)
            axes.set(title=title, xlabel="Scored on")
        drawn.colorbar(image, ax=panels, label=UNITS[result.unit])
        return png(drawn)
