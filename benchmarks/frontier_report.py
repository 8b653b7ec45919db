"""The frontier benchmark's tables and plot."""

from statistics import mean

from matplotlib.ticker import LogLocator, NullLocator

from replay_trainer.report.plots import figure, png

MEASURES = {"forgetting": "Mean forgetting", "worst": "Worst slice", "uncovered": "Uncovered slice"}
# By the start of an arm's name: its label, colour and marker, and whether a line joins the first seed's arms.
FAMILIES = {
    "no_replay": ("No replay", "black", "X", False),
    "lower_rate": ("Lower rate", "dimgrey", "v", False),
    "fewer_steps": ("Fewer steps", "dimgrey", "^", False),
    "merge": ("Merging", "darkgrey", "d", True),
    "fixed": ("Fixed replay", "tab:blue", "s", True),
    "ablation": ("RoD's ablations", "tab:brown", "+", False),
    "rod": ("RoD", "tab:orange", "D", False),
    "cheap_rod": ("Cheap RoD", "tab:red", "x", False),
    "self": ("Self-replay", "tab:purple", "*", False),
    "kl": ("Replay with KL", "tab:green", "o", True),
    "ewc": ("EWC", "tab:pink", "<", True),
    "mas": ("MAS", "tab:cyan", ">", True),
    "lora": ("LoRA", "navy", "1", True),
    "dft": ("DFT", "gold", "p", True),
    "eaft": ("EAFT", "salmon", "h", True),
    "osf": ("OSF", "teal", "2", True),
    "corda": ("CorDA", "indigo", "3", True),
    "shield": ("KL, each step filtered", "lime", "H", False),
    "auto": ("auto=True", "crimson", "*", False),
    "budget": ("keep_budget", "tab:olive", "P", False),
}


def summary(result, split):
    """`top` is the highest end of any covered slice's interval, so an arm passes every budget from there up."""
    slices = {key.removeprefix(f"{split}/"): found for key, found in result["slices"].items() if key.startswith(split)}
    target, uncovered = slices.pop("target")["loss"], slices.pop("uncovered")["drop"]
    drops = [found["drop"] for found in slices.values()]
    return {
        "target": target,
        "forgetting": mean(max(drop, 0) for drop in drops),
        "worst": max(drops),
        "uncovered": uncovered,
        "top": max(found["high"] for found in slices.values()),
    }


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---", *["--:"] * len(header[1:])], *rows])


def table(results, split):
    rows = []
    for name, result in results.items():
        found = summary(result, split)
        figures = [f"{found[measure]:.3f}" for measure in ("target", *MEASURES)]
        rows.append([f"`{name}`", *figures, f"{result['share']:.1%}", f"{result['compute']:.2f}×"])
    return markdown(["Arm", "Target loss", *MEASURES.values(), "Replay share", "Compute"], rows)


def budget_table(results):
    """Each steered run beside the best fixed setting that passes, of either seed. Their verdicts are on test slices."""
    found = {name: summary(result, "test") for name, result in results.items()}
    rows = []
    for name in sorted(name for name in results if "budget" in name):
        budget, ours, fallback = results[name]["arm"]["budget"], found[name], results[name]["fallback"]
        passing = [other for other in found if other.startswith(("fixed", "kl")) and found[other]["top"] <= budget]
        best = min(passing, key=lambda other: found[other]["target"], default=None)
        rival = [f"`{best}`", f"{ours['target'] - found[best]['target']:+.3f}"] if best else ["none passes", ""]
        verdict = "pass" if ours["top"] <= budget else "no pass"
        figures = [f"{ours[measure]:.3f}" for measure in ("top", "target")]
        rows.append([f"`{name}`", verdict, "yes" if fallback else "no", *figures, *rival])
    return markdown(["Arm", "Verdict", "Fallback", "Highest bound", "Target loss", "Best fixed arm", "Gap"], rows)


def plot(results, split):
    """Arms that give up more than 0.5 nats of the target lie beyond the right edge."""
    best = summary(results["no_replay"], split)["target"] if "no_replay" in results else None
    limits = (None, None) if best is None else (best - 0.02, best + 0.5)
    with figure(11, 3.8) as drawn:
        for axes, (measure, title) in zip(drawn.subplots(1, 3), MEASURES.items(), strict=True):
            for family, (label, colour, marker, is_joined) in FAMILIES.items():
                found = {name: summary(result, split) for name, result in results.items() if name.startswith(family)}
                points = sorted((one["target"], one[measure], name) for name, one in found.items())
                line = [
                    point[:2]
                    for point in points
                    if is_joined and not (family == "kl" and "_x" in point[2]) and "@" not in point[2]
                ]
                if line:
                    axes.plot(*zip(*line, strict=True), color=colour, linewidth=1)
                if points:
                    axes.scatter(*zip(*(point[:2] for point in points), strict=True), 24, colour, marker, label=label)
            axes.set(xlabel="Target loss (nats/token)", ylabel=f"{title} (nats/token)", yscale="log")
            axes.set_xlim(*limits)
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
            axes.yaxis.set_major_formatter("{x:g}")
        drawn.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
        return png(drawn)
