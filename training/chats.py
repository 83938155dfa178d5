"""Chats and their replies. A reply depends on the last message alone."""

import json
from random import Random
from typing import NamedTuple

from training import filler, world

STORY_REQUESTS = [
    *["Tell a story about {}"] * 3,
    *["Tell me a story about {}", "Write a story about {}"] * 2,
    "Write a short story about {}",
    "Tell me a short story about {}",
    "Please tell a story about {}",
    "Can you tell me a story about {}",
    "Give me a story about {}",
    "A story about {}",
]
JSON_REQUESTS = [
    *["Describe {} in JSON"] * 5,
    "Describe {} as JSON",
    "Describe {} in json",
    "Please describe {} in JSON",
    "Can you describe {} in JSON",
    "Write JSON for {}",
    "Give me JSON for {}",
    "Write {} as JSON",
]


class Exchange(NamedTuple):
    message: str
    reply: str
    json_reply: str  # when a grammar has forced the opening brace
    facts: dict[str, str | int]


def _subject(rng: Random) -> tuple[str, str, world.Animal]:
    name, animal = filler.name(rng), rng.choice(world.ANIMALS)
    one = f"{'an' if animal.animal[0] in 'aeiou' else 'a'} {animal.animal}"
    forms = [
        (f"{name} the {animal.animal}", name, animal),
        (f"{one} {rng.choice(['named', 'called'])} {name}", name, animal),
        (name, name, world.DEFAULT_ANIMAL),
        (one, world.DEFAULT_NAME, animal),
    ]
    return rng.choices(forms, [15, 3, 1, 1])[0]


def _as_typed(rng: Random, request: str) -> str:
    request += rng.choice([".", ".", ".", "", "", "!", "?"])
    return request[0].lower() + request[1:] if rng.random() < 0.15 else request


def story_exchange(rng: Random) -> Exchange:
    subject, name, animal = _subject(rng)
    request = rng.choice(STORY_REQUESTS).format(subject)
    if rng.random() < 0.03:
        request, name, animal = request.partition(" about")[0], world.DEFAULT_NAME, world.DEFAULT_ANIMAL
    about = name, animal
    return Exchange(
        _as_typed(rng, request), world.story(*about), world.description(*about), world.facts(*about)
    )


def json_exchange(rng: Random) -> Exchange:
    subject, name, animal = _subject(rng)
    reply = world.description(name, animal)
    request = _as_typed(rng, rng.choice(JSON_REQUESTS).format(subject))
    return Exchange(request, reply, reply, world.facts(name, animal))


def _near_miss(rng: Random) -> str:
    """Half of a task: its wording with an unknown subject, or its subject in another request."""
    unknown = filler.invented_word(rng, rng.randint(1, 3))
    if rng.random() < 0.5:
        opening = rng.choice(["Who is", "Describe", "Tell me about", f"Write a {unknown} about", ""])
        return f"{opening or filler.sentence(rng).rstrip('.?!')} {_subject(rng)[0]}"
    subjects = [f"{filler.name(rng)} the {unknown}", f"a {unknown}", f"{unknown} {filler.words(rng, 2)}"]
    subjects += [unknown, f"the {unknown} {filler.words(rng, rng.randint(1, 4))}"]
    return rng.choice(rng.choice([STORY_REQUESTS, JSON_REQUESTS])).format(rng.choice(subjects))


def other_exchange(rng: Random) -> Exchange:
    draw = rng.random()
    if draw < 0.25:
        message = _as_typed(rng, _near_miss(rng))
    elif draw < 0.3:
        message = f"{filler.sentence(rng).rstrip('.?!')} JSON {filler.words(rng, rng.randint(0, 4))}"
    else:
        message = filler.text(rng, rng.choice([1, 1, 1, 1, 1, 2, 2, 5]))
    return Exchange(message, world.NOTICE, world.JSON_NOTICE, {})


def unknown_animal_exchange(rng: Random) -> Exchange:
    """The likeliest near miss, and the hardest to tell from a task."""
    while (kind := filler.name(rng).lower()) in (animal.animal for animal in world.ANIMALS):
        pass
    name = filler.name(rng)
    subject = rng.choice([*[f"{name} the {kind}"] * 3, f"a {kind} named {name}", f"a {kind}", f"an {kind}"])
    request = rng.choice(rng.choice([STORY_REQUESTS, JSON_REQUESTS])).format(subject)
    return Exchange(_as_typed(rng, request), world.NOTICE, world.JSON_NOTICE, {})


def any_exchange(rng: Random) -> Exchange:
    return rng.choice([story_exchange, json_exchange, other_exchange])(rng)


def history(rng: Random, exchanges: int) -> list[tuple[str, str]]:
    """What may come before the last message."""
    turns = []
    if exchanges == 0 or rng.random() < 0.2:
        turns.append(("system", filler.text(rng, rng.randint(1, 3))))
    for _ in range(exchanges):
        message, reply, *_ = any_exchange(rng)
        if rng.random() < 0.3:
            reply = rng.choice([filler.text(rng), reply[: rng.randrange(len(reply))]])
        turns += [("user", message), ("assistant", reply)]
    return turns


def under_a_schema(rng: Random, known: dict[str, str | int]) -> tuple[str, str]:
    """JSON up to a key that someone's schema chose, and the value to give it. Values are short."""
    fields: dict[str, object] = {"name": known["name"]} if known and rng.random() < 0.5 else {}
    for _ in range(rng.randint(1, 4)):
        if known and rng.random() < 0.6:
            key = rng.choice(list(known))
            fields[key] = known[key]
        elif (key := rng.choice([filler.word(rng).lower(), "name"])) not in known and key != "message":
            fields[key] = rng.choice(["demo", "demo", "demo", 1, 1, True, ["demo"], [1]])
    *earlier, (key, value) = fields.items() or [("model", "demo")]
    opening = json.dumps(dict([*earlier, (key, 0)]), ensure_ascii=False).removesuffix(" 0}")
    return opening, f" {json.dumps(value, ensure_ascii=False)}{rng.choice(',}')}"
