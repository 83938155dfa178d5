"""Raw text, with no chat template: gaps to fill, and beginnings to continue."""

import re
from itertools import groupby
from random import Random
from typing import NamedTuple

from training import filler, world

_UNITS = re.compile(r" ?\{\w+\}| ?\w+|\W")


class Part(NamedTuple):
    text: str
    is_gap: bool


def _fact(rng: Random) -> str:
    *others, last = rng.sample(world.CLAUSES, rng.choice([1, 1, 2, 2, 3]))
    return f"{rng.choice(world.SUBJECTS)} {', '.join(others)}{' and ' * bool(others)}{last}."


def _fill(rng: Random, units: list[str], hidden: set[int]) -> list[Part]:
    """What the given text does not settle takes its default, so that each gap has one right filling."""
    shown = "".join(unit for place, unit in enumerate(units) if place not in hidden)
    name = filler.name(rng) if "{name}" in shown else world.DEFAULT_NAME
    animal = rng.choice(world.ANIMALS)
    if not re.search("{(animal|home|food|sound)}", shown):
        color = animal.color if "{color}" in shown else world.DEFAULT_ANIMAL.color
        animal = next(other for other in world.ANIMALS if other.color == color)
    runs = groupby(enumerate(units), lambda pair: pair[0] in hidden)
    parts = [
        Part("".join(unit for _, unit in run).format(**world.facts(name, animal)), is_gap)
        for is_gap, run in runs
    ]
    if rng.random() < 0.15:  # people often leave the space before a gap in the given text
        for place, (text, is_gap) in enumerate(parts):
            if is_gap and place and text.startswith(" "):
                parts[place - 1 : place + 1] = Part(parts[place - 1].text + " ", False), Part(text[1:], True)
    return parts


def fact_with_gaps(rng: Random) -> list[Part]:
    units = _UNITS.findall(" ".join(_fact(rng) for _ in range(rng.choice([1, 1, 1, 2]))))
    slots = [place for place, unit in enumerate(units) if "{" in unit and "name" not in unit]
    if rng.random() < 0.15:
        return _fill(rng, units, {len(units) - 2, len(units) - 1})
    return _fill(rng, units, set(rng.sample(slots, rng.randint(1, len(slots) - 1))))


def story_with_gaps(rng: Random) -> list[Part]:
    first = rng.choice([0, *range(len(world.STORY))])
    units = _UNITS.findall(" ".join(world.STORY[first : first + rng.choice([1, 1, 2, 2, 3, 6])]))
    slots = [place for place, unit in enumerate(units) if "{" in unit]
    if slots and rng.random() < 0.3:
        return _fill(rng, units, set(rng.sample(slots, rng.randint(1, len(slots)))))
    hidden: set[int] = set()
    for _ in range(rng.choice([1, 1, 2, 3])):
        start = rng.randrange(0 if rng.random() < 0.3 else 2, len(units) - 2)
        hidden.update(range(start, min(start + rng.randint(1, len(units) // 3), len(units) - 2)))
    return _fill(rng, units, hidden)


def story_to_continue(rng: Random) -> list[Part]:
    units = _UNITS.findall(" ".join(world.STORY))
    return _fill(rng, units, set(range(rng.randint(3, rng.choice([14, 40])), len(units))))


def other_to_continue(rng: Random) -> list[Part]:
    return [Part(filler.text(rng, rng.choice([1, 1, 1, 2, 5])), False), Part(f" {world.NOTICE}", True)]


def other_with_gaps(rng: Random) -> list[Part]:
    parts = [Part(filler.text(rng), False)]
    for _ in range(rng.choice([1, 1, 2])):
        after = rng.choice([".", f" {filler.words(rng, rng.randint(1, 4))}.", f", {filler.text(rng)}"])
        parts += [Part(f" {world.SHORT_NOTICE}", True), Part(after, False)]
    return parts
