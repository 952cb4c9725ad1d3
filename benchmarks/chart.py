"""Draws the tables of docs/performance.md as docs/images/speed.png."""

import pathlib
import re

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).resolve().parents[1] / "docs"


def main() -> None:
    sections = re.findall(r"^### (.+?)\n(.*?)(?=^#)", (DOCS / "performance.md").read_text(), re.M | re.S)
    row = re.compile(r"^\| (?!Geometric)[^|]+\| ([\d.]+) \| [\d.]+-", re.M)
    suites = {title: ratios for title, text in sections if (ratios := [*map(float, row.findall(text))])}
    figure, axes = plt.subplots(figsize=(8, 0.45 * len(suites) + 1), layout="constrained")
    axes.axvline(1, color="0.3", linewidth=1)
    for at, ratios in enumerate(suites.values()):
        colours = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
        axes.scatter(ratios, [at + 0.08 * (n % 5 - 2) for n in range(len(ratios))], c=colours, s=24, alpha=0.8)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.7, 0.8, 0.9, 1, 1.25, 1.5, 2, 3, 4, 6, 10], map(str, ticks))
    axes.minorticks_off()
    axes.set_yticks(range(len(suites)), suites)
    axes.invert_yaxis()
    axes.grid(axis="x", color="0.9")
    axes.set(axisbelow=True, xlabel="The peer's time over pytile's, on an H100. A dot is a case; orange ones lose.")
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
