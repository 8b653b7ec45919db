"""The frontier benchmark's table and plot."""

from statistics import mean

from replay_trainer.evaluate.plots import figure, png

MEASURES = {"forgetting": "Mean forgetting", "worst": "Worst slice", "uncovered": "Uncovered slice"}


def summary(result, split):
    slices = {key.removeprefix(f"{split}/"): found for key, found in result["slices"].items() if key.startswith(split)}
    target, uncovered = slices.pop("target")["loss"], slices.pop("uncovered")["drop"]
    drops = [found["drop"] for found in slices.values()]
    return {
        "target": target,
        "forgetting": mean(max(drop, 0) for drop in drops),
        "worst": max(drops),
        "uncovered": uncovered,
    }


def table(results, split):
    lines = [
        f"| Arm | Target loss | {' | '.join(MEASURES.values())} | Replay share | Compute |",
        "| --- |" + " --: |" * 6,
    ]
    for name, result in results.items():
        figures = " | ".join(f"{value:.3f}" for value in summary(result, split).values())
        lines.append(f"| {name} | {figures} | {result['share']:.1%} | {result['compute']:.2f}× |")
    return "\n".join(lines)


def plot(results, split):
    families = {}
    for name, result in results.items():
        if "model" not in result["arm"]:
            family = name.partition("@")[0]
            family = family.partition("_")[0] if family.startswith(("fixed", "merge")) else family
            families.setdefault(family.replace("_", " "), []).append(summary(result, split))
    with figure(10, 3.4) as drawn:
        for axes, (measure, title) in zip(drawn.subplots(1, 3), MEASURES.items(), strict=True):
            for index, (family, points) in enumerate(families.items()):
                xs, ys = zip(*sorted((point["target"], point[measure]) for point in points), strict=True)
                line = "-" if family in ("fixed", "merge") else ""
                axes.plot(xs, ys, marker="os^vDP"[index % 6], linestyle=line, label=family)
            axes.set(xlabel="Target loss (nats/token)", ylabel=f"{title} (nats/token)", yscale="log")
        drawn.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
        return png(drawn)
