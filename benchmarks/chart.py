"""Draws docs/speed.svg from the ratios in the first two training sections of docs/benchmarks.md.

python -m benchmarks.chart
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    table = "".join(re.split(r"\n#+ ", (DOCS / "benchmarks.md").read_text("utf-8"))[1:3])
    found = re.findall(r"^\| `([^`]+)`.*\*\*([\d.]+)\*\*", table, re.MULTILINE)
    ratios, names = zip(*sorted((float(ratio), name) for name, ratio in found), strict=True)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    figure, axes = plt.subplots(figsize=(7, 0.8 + 0.26 * len(names)), layout="constrained")
    axes.bar_label(axes.barh(names, ratios, color="#b5651d"), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Training speed, as a multiple of PEFT's, on 2 AVX2 cores")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
