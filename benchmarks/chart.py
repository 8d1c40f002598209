"""A bar chart of each library's best speed, as a share of Feedline's."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.report import Results, typical

_COLOURS = {
    "Feedline": "#d1495b",
    "torch": "#30638e",
    "Grain": "#5b8e7d",
    "SPDL": "#edae49",
    "tf.data": "#8d96a3",
}


def draw_chart(results: dict[str, Results], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    for group, measured in enumerate(results.values()):
        speeds = {c.name: typical(rounds).samples_a_second for c, rounds in measured.items()}
        ours = next(iter(speeds.values()))
        for place, (library, colour) in enumerate(_COLOURS.items()):
            if best := [speed for name, speed in speeds.items() if name.startswith(library)]:
                label = None if group else library
                axes.bar(
                    group + (place - 2) / 6, max(best) / ours, 1 / 6.5, color=colour, label=label
                )
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("Samples a second, Feedline = 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
