"""Redraws tokens.svg from reports of `nvfp4 bench --model NAME --generate --json`.

    pip install matplotlib
    python docs/plot_tokens.py REPORT...

Each model and GPU needs two reports, one of them made with NVFP4_LAUNCHES=1.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

BARS = (
    ("limit", "what memory allows", "0.8"),
    ("one resident kernel", "resident kernel", "C0"),
    ("launches", "launches", "C1"),
)


def main(paths: list[str]) -> None:
    speeds: dict[str, dict[str, float]] = {}
    for report in (json.loads(Path(path).read_text()) for path in paths):
        own = speeds.setdefault(f"{report['model']}\n{report['device'].split()[1]}", {"limit": report["limit"]})
        own[report["way"].split(",")[0]] = report["tokens_per_second"]["after a prompt of 128"]

    plt.rcParams["svg.fonttype"] = "none"
    figure, panel = plt.subplots(figsize=(9, 3.6), layout="constrained")
    for at, (key, label, colour) in enumerate(BARS):
        places = [place + 0.27 * (at - 1) for place in range(len(speeds))]
        panel.bar_label(
            panel.bar(places, [own[key] for own in speeds.values()], 0.27, label=label, color=colour), fmt="%.0f"
        )
    panel.set_xticks(range(len(speeds)), list(speeds))
    panel.set(ylabel="tokens a second, after a prompt of 128")
    panel.margins(y=0.1)
    panel.legend(loc="upper left")
    figure.savefig(Path(__file__).with_name("tokens.svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(sys.argv[1:])
