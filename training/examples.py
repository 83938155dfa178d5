"""Turns generated text into masked token sequences, like those that a server's passes see."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from tokenizers import Tokenizer

from training import chats, filler, gaps, world
from training.tokenizer import END, MASK, START, TURN_END, render_chat

CONTEXT = 2048
BLOCK = 32
IGNORED = -100
_RUN = 24  # tokens that stay together when a prompt is spread out


@dataclass
class Example:
    inputs: list[int]
    targets: list[int]  # IGNORED where there is no loss
    positions: list[int]
    log_counts: list[float]  # added to the attention scores: a token may stand for several


class Examples:
    """`brief` makes long canvases and chats rare, since they cost more."""

    def __init__(self, tokenizer: Tokenizer, rng: Random, brief: bool) -> None:
        self._tokenizer, self._rng = tokenizer, rng
        self._short_share, self._long_share = (0.5, 0.02) if brief else (0.0, 0.15)
        self._history_share = 0.05 if brief else 0.25
        self._start, self._end, self._mask, self._turn_end = self._encode(START + END + MASK + TURN_END)

    def draw(self) -> Example:
        rng = self._rng
        shares: dict[Callable[[], Example], int] = {
            lambda: self._chat(chats.story_exchange(rng)): 24,
            lambda: self._chat(chats.json_exchange(rng)): 20,
            lambda: self._chat(chats.other_exchange(rng)): 11,
            lambda: self._chat(chats.unknown_animal_exchange(rng)): 9,
            self._under_a_schema: 6,
            lambda: self._raw(gaps.fact_with_gaps(rng)): 13,
            lambda: self._raw(gaps.story_with_gaps(rng)): 20,
            lambda: self._raw(gaps.story_to_continue(rng)): 2,
            lambda: self._raw(gaps.other_to_continue(rng)): 3,
            lambda: self._raw(gaps.other_with_gaps(rng)): 3,
        }
        return rng.choices(list(shares), list(shares.values()))[0]()

    def opening(self) -> Example:
        """A fact, or a reply as far as its name and its animal."""
        rng = self._rng
        if rng.random() < 0.2:
            return self._raw(gaps.fact_with_gaps(rng), longest=4)
        exchange = rng.choice([chats.story_exchange, chats.json_exchange])(rng)
        prompt = self._encode(render_chat([("user", exchange.message)]))
        canvas = self._encode(exchange.reply)[:20]
        masked = self._choose_masks(list(range(len(prompt), len(prompt) + len(canvas))), len(canvas))
        return self._example(prompt + canvas, masked)

    def long_prompt(self) -> Example:
        """A prompt of many hundred tokens, for real."""
        rng = self._rng
        if rng.random() < 0.6:
            return self._chat(chats.any_exchange(rng), chats.history(rng, rng.randint(3, 8)))
        text = filler.text(rng, rng.randint(10, 40))
        if rng.random() < 0.3:
            return self._raw([gaps.Part(text, False), gaps.Part(f" {world.NOTICE}", True)])
        return self._chat(chats.Exchange(text, world.NOTICE, world.JSON_NOTICE, {}), [])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def _canvas_length(self, reply_length: int) -> int:
        if self._rng.random() < self._short_share:
            return BLOCK
        if self._rng.random() < self._long_share:
            return self._rng.choice([256, 256, self._rng.randint(128, 256)])
        return BLOCK * self._rng.randint(1, reply_length // BLOCK + 1 + (self._rng.random() < 0.3))

    def _chat(self, exchange: chats.Exchange, earlier: list[tuple[str, str]] | None = None) -> Example:
        rng = self._rng
        if earlier is None:
            earlier = chats.history(rng, rng.choice([0, 1, 1, 1, 2])) * (rng.random() < self._history_share)
        prompt = self._encode(render_chat([*earlier, ("user", exchange.message)]))
        forced = exchange.reply != exchange.json_reply and rng.random() < 0.12
        reply = [*self._encode(exchange.json_reply if forced else exchange.reply), self._turn_end]
        length = self._canvas_length(len(reply))
        canvas = (reply + [self._end] * length)[:length]
        masked = self._choose_masks(list(range(forced, length)), len(reply))
        example = self._example(prompt + canvas, {len(prompt) + offset for offset in masked})
        if earlier:
            self._spread(example, len(prompt) - len(self._encode(render_chat([("user", exchange.message)]))))
        elif not exchange.facts:
            self._spread(example, len(prompt) - BLOCK)
        return example

    def _under_a_schema(self) -> Example:
        """A grammar commits from left to right, and picks the keys: only the next value is to be learnt."""
        rng = self._rng
        exchange = rng.choice([chats.json_exchange, chats.other_exchange])(rng)
        opening, value = chats.under_a_schema(rng, exchange.facts)
        given = self._encode(render_chat([("user", exchange.message)]) + opening)
        value_ids = self._encode(value)
        unknown = [IGNORED] * self._canvas_length(0)
        tokens = given + value_ids + unknown
        return self._example(tokens, set(range(len(given) + rng.randrange(len(value_ids)), len(tokens))))

    def _raw(self, parts: list[gaps.Part], longest: int = 256) -> Example:
        rng = self._rng
        tokens = [self._start] if parts[0].is_gap else []
        open_places: list[int] = []
        exact, spoken = rng.random() < 0.35, 0
        for place, (text, is_gap) in enumerate(parts):
            ids = self._encode(text)
            if is_gap:
                if place == len(parts) - 1:
                    length = rng.randint(1, 24) if rng.random() < 0.3 else self._canvas_length(len(ids))
                elif len(parts) == 3 and rng.random() < self._long_share / 2:
                    length = max(len(ids), rng.choice([32, 64, 128, 256]))
                elif world.SHORT_NOTICE in text:
                    length = rng.randint(1, rng.choice([8, 40]))
                else:
                    length = len(ids) + (0 if exact else rng.randint(0, rng.choice([3, 8, 16])))
                length = min(length, longest)
                spoken = len(open_places) + min(len(ids), length)
                ids = (ids + [self._end] * length)[:length]  # a stop token ends a gap early
                open_places += range(len(tokens), len(tokens) + length)
            tokens += ids
        return self._example(tokens, self._choose_masks(open_places, spoken))

    def _choose_masks(self, places: list[int], spoken: int) -> set[int]:
        """Mostly as decoding leaves them: finished text, a block partly masked, then only masks."""
        rng = self._rng
        spoken = min(spoken, len(places))
        rate = 1.0 if rng.random() < 0.45 else rng.random()
        done = rng.choice([0, 0, rng.randrange(spoken) // BLOCK * BLOCK, rng.randrange(spoken)])
        block_end = len(places) if rng.random() < 0.25 else (done // BLOCK + 1) * BLOCK
        partly = {place for place in places[done:block_end] if rng.random() < rate}
        return partly.union(places[block_end:]) or {places[done]}

    def _example(self, tokens: list[int], masked: set[int]) -> Example:
        inputs, targets = list(tokens), [IGNORED] * len(tokens)
        for place in sorted(masked):
            inputs[place] = self._mask
            # Padding is easy and plentiful, so only a sample of it is scored.
            is_padding = place >= 16 and tokens[place - 16] == tokens[place] == self._end
            if not is_padding or self._rng.random() < 0.15:
                targets[place] = tokens[place]
        return Example(inputs, targets, list(range(len(tokens))), [0.0] * len(tokens))

    def _spread(self, example: Example, count: int) -> None:
        """Make the first `count` tokens look like many more, at no cost: further apart, and each heavier."""
        room = CONTEXT - len(example.inputs)
        runs = count // _RUN
        if runs < 1 or room < 1 or self._rng.random() < 0.5:
            return
        skip = int(room * self._rng.random() ** 2) // runs
        example.positions = [place + skip * min(place // _RUN, runs) for place in example.positions]
        example.log_counts[1 : runs * _RUN] = [math.log(1 + skip / _RUN)] * (runs * _RUN - 1)
