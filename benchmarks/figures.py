"""Collects samples, and prints them with their spread."""

import statistics
from collections import defaultdict


def table():
    return defaultdict(list)


def show(title, unit, samples, against):
    """Medians with their range. Each ratio is taken within a round, against that round's peer."""
    print(f"\n{title} ({unit})")
    for name, values in samples.items():
        line = f"  {name:<12} {spread(values)}"
        if name.startswith("gpusafe"):
            for peer in against:
                line += f"   {spread([a / b for a, b in zip(values, samples[peer], strict=True)])} x {peer}"
        print(line, flush=True)


def spread(values):
    return f"{statistics.median(values):.4g} [{min(values):.4g} to {max(values):.4g}]"
