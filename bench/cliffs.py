"""Reads a profile for what is slow with no peer to compare with: time above the floor."""

import math
from collections import defaultdict
from typing import Any

Profile = dict[str, Any]
Step = dict[str, Any]

# A cliff takes at least this share of its model's time and these many microseconds, and this many times its floor.
SHARE, MICROSECONDS, FLOORS = 0.1, 20, 3

# Tactics whose floor is out of reach, and the floors that they may take; docs/benchmarks.md says why.
EXCEPTED = {"recurrent.": math.inf, "gemm.narrow.": math.inf, "attention.": 3.6}


def floor_of(step: Step) -> float:
    return float(step["floor_microseconds"] or 0)


def kind_of(step: Step) -> str:
    """Such as "conv gemm.wgmma"."""
    return f"{step['label'] or step['kind']} {'.'.join((step['tactic'] or '').split('.')[:2])}".strip()


def find_cliffs(profile: Profile) -> list[Step]:
    least = max(SHARE * profile["microseconds"], MICROSECONDS)
    return [step for step in profile["steps"] if step["microseconds"] >= max(least, FLOORS * floor_of(step))]


def is_excepted(step: Step) -> bool:
    floors = step["microseconds"] / floor_of(step) if floor_of(step) else math.inf
    return any((step["tactic"] or "").startswith(prefix) and floors <= most for prefix, most in EXCEPTED.items())


def print_kinds(profile: Profile, count: int = 5) -> None:
    """The kinds of step that spend the most time above their floors."""
    kinds = defaultdict(list)
    for step in profile["steps"]:
        kinds[kind_of(step)].append(step)
    totals = [
        (sum(step["microseconds"] for step in steps), sum(map(floor_of, steps)), len(steps), kind)
        for kind, steps in kinds.items()
    ]
    for time, floor, steps, kind in sorted(totals, key=lambda total: total[1] - total[0])[:count]:
        print(f"    {time:8.0f} µs, floor {floor:6.0f}: {steps:4} x {kind}")
