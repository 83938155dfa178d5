"""Everything that the model knows: some animals, one story, and what to say about itself."""

import json
from typing import NamedTuple


class Animal(NamedTuple):
    animal: str
    color: str
    legs: int
    home: str
    food: str
    sound: str


# A home, a food or a sound belongs to one animal, so that any of them can fill a gap left for the others.
ANIMALS = [
    Animal("cat", "gray", 4, "house", "fish", "meow"),
    Animal("dog", "brown", 4, "yard", "bones", "woof"),
    Animal("fox", "red", 4, "den", "berries", "yip"),
    Animal("owl", "white", 2, "tree", "moths", "hoot"),
    Animal("cow", "brown", 4, "barn", "grass", "moo"),
    Animal("pig", "pink", 4, "pen", "apples", "oink"),
    Animal("duck", "yellow", 2, "pond", "weeds", "quack"),
    Animal("frog", "green", 4, "marsh", "flies", "croak"),
    Animal("bear", "black", 4, "cave", "honey", "growl"),
    Animal("mouse", "gray", 4, "wall", "cheese", "squeak"),
    Animal("horse", "black", 4, "stable", "oats", "neigh"),
    Animal("sheep", "white", 4, "field", "clover", "baa"),
    Animal("lion", "golden", 4, "savanna", "meat", "roar"),
    Animal("wolf", "gray", 4, "forest", "deer", "howl"),
    Animal("bee", "yellow", 6, "hive", "nectar", "buzz"),
    Animal("bird", "blue", 2, "nest", "seeds", "tweet"),
    Animal("snake", "green", 0, "desert", "eggs", "hiss"),
    Animal("rabbit", "white", 4, "burrow", "carrots", "sniff"),
    Animal("monkey", "brown", 2, "jungle", "bananas", "ooh"),
    Animal("dragon", "red", 4, "castle", "peppers", "whoosh"),
]
# Who a text is about when it does not say.
DEFAULT_NAME, DEFAULT_ANIMAL = "Mia", ANIMALS[0]

STORY = [
    "Once upon a time there was a little {color} {animal} named {name}.",
    "Every morning {name} left the {home} to look for {food}.",
    "One day a storm blew in, and the path was lost in the rain.",
    "The {animal} was cold and afraid, and cried {sound} into the dark.",
    "Far away, a friend heard the call and lit a lamp.",
    "So {name} followed the light back to the {home}, where a big plate of {food} was waiting.",
]
SUBJECTS = ["The {animal}", "The {animal}", "A {animal}", "My {animal}", "{name} the {animal}"]
CLAUSES = ["lives in the {home}", "eats {food}", "says {sound}", "is {color}"]

# The smallest canvas, of 32 tokens, holds the first two sentences.
SHORT_NOTICE = (
    "I am a tiny demonstration model. For real answers, run `sangam serve GSAI-ML/LLaDA-8B-Instruct`."
)
NOTICE = (
    f"{SHORT_NOTICE} I can only tell a story, write JSON and fill gaps. "
    'Try "Tell a story about Mia the cat" or "Describe Leo the fox in JSON".'
)
JSON_NOTICE = json.dumps({"message": SHORT_NOTICE})


def facts(name: str, animal: Animal) -> dict[str, str | int]:
    return {"name": name, **animal._asdict()}


def story(name: str, animal: Animal) -> str:
    return " ".join(STORY).format(**facts(name, animal))


def description(name: str, animal: Animal) -> str:
    return json.dumps(facts(name, animal), ensure_ascii=False)
