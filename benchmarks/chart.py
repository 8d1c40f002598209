"""A bar chart of Feedline's speed over the fastest peer's, for each kind of work."""

from pathlib import Path

import matplotlib.pyplot as plt

_AHEAD, _BEHIND = "#30638e", "#d1495b"
_TICKS = 0.5, 1, 2, 4, 8, 16


def draw_chart(ratios: dict[str, float], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 8, "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, 2, figsize=(8.5, 3.6), sharex=True, layout="constrained")
    ranked = sorted(ratios.items(), key=lambda entry: -entry[1])
    half = (len(ranked) + 1) // 2
    for axes, part in zip(panels, (ranked[:half], ranked[half:]), strict=True):
        works, values = zip(*part, strict=True)
        colours = [_AHEAD if value >= 1 else _BEHIND for value in values]
        bars = axes.barh(works, [value - 1 for value in values], left=1, color=colours)
        axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=2)
        axes.set_xscale("log")
        axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
        axes.minorticks_off()
        axes.set_xlim(min(ratios.values()) / 1.7, max(ratios.values()) * 1.9)
        axes.set_ylim(half - 0.4, -0.6)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Feedline's speed over that of the fastest other loader, on two cores")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
