"""Invented names, and text of every kind that asks for none of the model's tasks."""

import re
import string
from random import Random

from training.world import ANIMALS, NOTICE, STORY

NAMES = """
    Mia Leo Max Sam Tom Ben Bob Ada Anna Luna Lily Emma Alice Bella Milo Oscar
""".split()
WORDS = """
    the a an of to in and is are was it you your I me my we for on with that this be do does can not have
    what how why who when where which about from as at by or if there please tell write give make show
    explain describe help story time people name named called short new good one two all some more like know
    would
""".split()
_OPENINGS = """Hello|Hi|Hey|Thanks|Good morning|What is|What are|Who is|Who are you|Why do|How do I|
How many|Where is|When did|Can you|Could you|Please|Write a|Write|Tell me|Tell me a|Tell me about|Tell a|
Describe|Describe the|Explain|Give me|List|Translate|Summarize|Repeat:|Count|I need|Is|You are a|The|A|My|
Once|One|Every|So|Dear|Make a|Show me|What does the|Create a""".replace("\n", "").split("|")
_TASK_WORDS = sorted(set(re.findall("[A-Za-z]{2,}", f"{ANIMALS} {STORY} {NOTICE} {NAMES} {WORDS}")))
_ONSETS = [*"bcdfghjklmnprstvwyzbdklmnrstlnr", *"ch sh th br cr dr fr gr tr st ph kh cl fl qu x".split()]
_VOWELS = [*"aeiouaeioaeiay", *"ia ie ee ou ai ea oo io au".split()]
_CODAS = [*"nrlsmtdkxnrlshbcfgpvwz", *"ll nn tt ng nd rt ck ss".split()]
_SCRIPTS = [(0x3B1, 25), (0x410, 64), (0x5D0, 27), (0x627, 36), (0x905, 70), (0xE01, 46), (0x3041, 180)]
_SCRIPTS += [(0x4E00, 20_000), (0x4E00, 20_000), (0xAC00, 11_000), (0x1F300, 800), (0xC0, 190), (0x2010, 24)]
_MARKS = [*"()[]{}=+-*/<>:;,._#\"'`|", "\n", "\n    ", "\n\n", " = ", "):\n", '": "', '{"', '"}', ", ", "```"]


def invented_word(rng: Random, syllables: int) -> str:
    word = "".join(
        rng.choice(_ONSETS) * (place > 0 or rng.random() < 0.8)
        + rng.choice(_VOWELS)
        + rng.choice(_CODAS) * (rng.random() < 0.35)
        for place in range(syllables)
    )
    if rng.random() < 0.1:
        place = rng.randrange(len(word))
        word = word[:place] + rng.choice(string.ascii_lowercase + "éëáíöü") + word[place + 1 :]
    return word


def _spliced_word(rng: Random, pieces: int) -> str:
    """Pieces of the tokenizer's own words. They make its rare tokens, which a real name may hold."""
    sources = rng.choices(_TASK_WORDS, k=pieces)
    return "".join(source[rng.randrange(len(source) - 1) :][: rng.randint(2, 4)] for source in sources)


def name(rng: Random) -> str:
    if rng.random() < 0.15:
        return rng.choice(NAMES)
    invent = _spliced_word if rng.random() < 0.35 else invented_word
    while not 2 <= len(word := invent(rng, rng.choice([1, 2, 2, 2, 3, 3, 4]))) <= 11:
        pass
    return word.capitalize()


def word(rng: Random) -> str:
    draw = rng.random()
    if draw < 0.5:
        return rng.choice(WORDS)
    if draw < 0.58:
        return str(rng.choice(rng.choice(ANIMALS)[:1] * 4 + rng.choice(ANIMALS)))
    if draw < 0.66:
        return name(rng)
    if draw < 0.7:
        return str(rng.randrange(10 ** rng.randint(1, 4)))
    invented = invented_word(rng, rng.randint(1, 3))
    return invented.upper() if draw < 0.71 else invented


def words(rng: Random, count: int) -> str:
    return " ".join(word(rng) for _ in range(count))


def sentence(rng: Random) -> str:
    opening = rng.choice(_OPENINGS) if rng.random() < 0.7 else word(rng).capitalize()
    text = f"{opening} {words(rng, rng.choice([0, 1, 1, 2, 2, 3, 4, 5, 7, 10]))}".strip()
    text += rng.choice([".", ".", "?", "?", "!", "", "", ":", ","])
    return text.lower() if rng.random() < 0.15 else text


def _foreign(rng: Random) -> str:
    first, count = rng.choice(_SCRIPTS)
    letters = (chr(first + rng.randrange(count)) for _ in range(rng.randint(1, 12)))
    return "".join(letter + " " * (rng.random() < 0.15) for letter in letters)


def _code(rng: Random) -> str:
    return "".join(word(rng) + rng.choice(_MARKS) for _ in range(rng.randint(1, 8)))


def _keystrokes(rng: Random) -> str:
    return "".join(rng.choices(string.printable[:97], k=rng.randint(1, 3))) * rng.choice([1, 1, 2, 8])


def text(rng: Random, pieces: int = 1) -> str:
    kinds = rng.choices([sentence, _foreign, _code, _keystrokes], [15, 2, 2, 1], k=pieces)
    return rng.choice([" ", " ", "\n"]).join(kind(rng) for kind in kinds).strip() or "?"
