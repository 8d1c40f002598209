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
    "timm": "#00798c",
    "WebDataset": "#7b5ea7",
    "LitData": "#a26b47",
}


def draw_chart(results: dict[str, Results], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(9, 3.2), layout="constrained")
    width, bars = 1 / (len(_COLOURS) + 1), {}
    for group, measured in enumerate(results.values()):
        speeds = {c.name: typical(rounds).samples_a_second for c, rounds in measured.items()}
        ours = next(iter(speeds.values()))
        for place, (library, colour) in enumerate(_COLOURS.items()):
            if best := [speed for name, speed in speeds.items() if name.startswith(library)]:
                across = group + (place + 0.5 - len(_COLOURS) / 2) * width
                bars[library] = axes.bar(across, max(best) / ours, 0.92 * width, color=colour)
    axes.set_xticks(range(len(results)), list(results))
    axes.set_ylabel("Samples a second, Feedline = 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        bars.values(), bars, loc="outside upper center", ncols=len(_COLOURS), frameon=False
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})
