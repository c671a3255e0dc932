"""The chart: a panel of bars for each figure."""

import matplotlib.pyplot as plt
from environments import CONTESTANTS, PEERS
from report import ROWS, column, measured, show

COLOURS = dict.fromkeys(PEERS, "#8b96a5") | {"microcrew": "#1f6fd0", "microcrew-groq": "#1f6fd0"}
FLOOR = "#d3d8df"
DRAWN = [row for row in ROWS if row.workload != "uneven"]  # whose bars are all alike


def draw(results, path):
    plt.switch_backend("agg")
    figure, panels = plt.subplots(2, 3, figsize=(11, 6.4), sharey=True, layout="constrained")
    for row, panel in zip(DRAWN, panels.flat, strict=True):
        cells = column(results, row)
        lengths = [cell if measured(cell) else 0 for cell in cells.values()]
        labels = [CONTESTANTS[name].label for name in cells]
        bars = panel.barh(labels, lengths, color=[COLOURS.get(name, FLOOR) for name in cells], height=0.72)
        panel.bar_label(bars, [show(cell) for cell in cells.values()], padding=3, fontsize=9)
        panel.set_title(row.title, loc="left", fontsize=11, fontweight="bold")
        panel.set(xlim=(0, 1.2 * max(lengths) or 1), xticks=[])
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.suptitle("Shorter is better. Each panel has a scale of its own, from zero.", fontsize=10, color="#555")
    figure.savefig(path, dpi=120)
