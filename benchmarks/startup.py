"""Processor time and memory up to the first steps of a transformer, beside Keras's `fit`."""

import argparse
import statistics

from benchmarks.measuring import figures_from, machine

Figures = dict[str, float]
ENTRIES = (1, 3, 10)
# (figure, its name, the contender to divide by, the most that the ratio should be), on 8 devices
TARGETS = [
    ("first_1", "First step", ("fit", 8), 0.25),
    ("first_1", "First step", ("ours", 1), 3),
    ("memory_1", "Memory added", ("fit", 8), 0.5),
    ("step", "Later steps", ("fit", 8), 0.7),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="1,2,8", help="the device counts to try")
    parser.add_argument("--contenders", default="ours,fit")
    parser.add_argument("--entries", type=int, default=max(ENTRIES), help="the most to try")
    parser.add_argument("--runs", type=int, default=3, help="each figure is their median")
    options = parser.parse_args()
    counts = [count for count in ENTRIES if count <= options.entries]
    print(f"{machine()}. Processor seconds, and MB added, until so many entries have stepped.\n")
    columns = " | ".join(f"{count}: s | {count}: MB" for count in counts)
    print(f"| Devices | Contender | {columns} | Later step, ms |")
    print("|---" * (3 + 2 * len(counts)) + "|")
    found: dict[tuple[str, int], Figures] = {}
    for devices in map(int, options.devices.split(",")):
        for name in options.contenders.split(","):
            figures = found[name, devices] = _measure(name, devices, counts, options.runs)
            cells = " | ".join(_cells(figures, count) for count in counts)
            print(f"| {devices} | {name} | {cells} | {figures['step'] * 1e3:,.0f} |", flush=True)
    print("\n| On 8 devices | Against | Ratio | Target |\n" + "|---" * 4 + "|")
    for figure, title, other, most in TARGETS:
        if ("ours", 8) in found and other in found:
            value = found["ours", 8][figure] / found[other][figure]
            verdict = "" if value <= most else ", missed"
            print(f"| {title} | {other[0]} on {other[1]} | {value:.2f} | {most}{verdict} |")


def _measure(name: str, devices: int, counts: list[int], runs: int) -> Figures:
    arguments = name, str(devices), *map(str, counts)
    found = [figures_from("benchmarks.startup_process", *arguments) for _ in range(runs)]
    return {key: statistics.median(figures[key] for figures in found) for key in found[0]}


def _cells(figures: Figures, entries: int) -> str:
    if f"first_{entries}" not in figures:
        return " | "
    return f"{figures[f'first_{entries}']:.1f} | {figures[f'memory_{entries}']:,.0f}"


if __name__ == "__main__":
    main()
