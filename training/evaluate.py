"""python -m training.evaluate [MODEL]: how often each task comes out exactly right, through `sangam.LLM`."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from random import Random
from typing import Any, NamedTuple

import click

from sangam import LLM, SamplingParams
from sangam.replies import Reply
from training import held_out, world
from training.chats import JSON_REQUESTS, STORY_REQUESTS
from training.tokenizer import train_tokenizer

CANVASES = [None, None, 32, 64, 128, 192]  # None is the default, 256
ANY_OBJECT = {"type": "json_object"}
_tokenizer = cache(train_tokenizer)


class Case(NamedTuple):
    task: str
    prompt: object
    ask: Callable[[LLM], list[Reply]]
    is_right: Callable[[Reply], bool]


def _says(expected: str) -> Callable[[Reply], bool]:
    """All of it, or as much as the canvas holds."""
    return lambda reply: (
        expected.startswith(reply.text) and len(reply.text) > len(reply.token_ids)
        if reply.finish_reason == "length"
        else reply.text == expected
    )


def _chat(task: str, turns: list[str], expected: str, system: str = "", **fields: Any) -> Case:
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    return Case(task, turns[-1], lambda llm: llm.chat(messages, SamplingParams(**fields)), _says(expected))


def _suffix(task: str, before: str, gap: str, after: str, length: int | None) -> Case:
    params = SamplingParams(suffix=f" {after}", max_tokens=length or len(_tokenizer().encode(f" {gap}")))
    return Case(task, gap, lambda llm: llm.generate(before, params), lambda reply: reply.text == f" {gap}")


def _schema(values: dict[str, Any]) -> dict[str, Any]:
    kinds = {
        key: {"type": "string" if isinstance(value, str) else "integer"} for key, value in values.items()
    }
    schema = {"type": "object", "properties": kinds, "required": list(kinds)}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def _task(rng: Random, name: str, kind: str) -> tuple[str, str]:
    animal = rng.choice(world.ANIMALS)
    requests, reply = (STORY_REQUESTS, world.story) if kind == "story" else (JSON_REQUESTS, world.description)
    return rng.choice(requests).format(f"{name} the {animal.animal}") + rng.choice([".", ""]), reply(
        name, animal
    )


def _earlier_turns(rng: Random, exchanges: int) -> list[str]:
    turns: list[str] = []
    for kind in rng.choices(["story", "json", "other"], k=exchanges):
        other = rng.choice(held_out.QUESTIONS), world.NOTICE
        turns += other if kind == "other" else _task(rng, rng.choice(held_out.NAMES), kind)
    return turns


def _task_cases(rng: Random, name: str) -> Iterator[Case]:
    request, reply = _task(rng, name, "story")
    yield _chat("Story", [request], reply, max_tokens=rng.choice(CANVASES))
    request, reply = _task(rng, name, "json")
    yield _chat("JSON", [request], reply, max_tokens=rng.choice(CANVASES))
    yield _chat("JSON, with `json_object`", [request], reply, response_format=ANY_OBJECT)
    values = json.loads(reply)
    yield _chat("JSON, with a schema of its seven keys", [request], reply, response_format=_schema(values))
    values = {key: values[key] for key in rng.sample(list(values), 3)}
    reply = json.dumps(values, ensure_ascii=False)
    yield _chat(
        "JSON, with a schema of three, in any order", [request], reply, response_format=_schema(values)
    )
    request, reply = _task(rng, name, rng.choice(["story", "json"]))
    yield _chat(
        "Story or JSON, after 1 to 4 exchanges", [*_earlier_turns(rng, rng.randint(1, 4)), request], reply
    )
    yield _chat("Story or JSON, after a system prompt", [request], reply, rng.choice(held_out.SYSTEM_PROMPTS))


def _gap_cases(rng: Random, name: str) -> Iterator[Case]:
    animal = rng.choice(world.ANIMALS)
    parts: list[str | int] = [
        f"{name} the",
        rng.randint(1, 4),
        " lives in the",
        rng.randint(1, 4),
        f" and says {animal.sound}.",
    ]
    whole = f"{name} the {animal.animal} lives in the {animal.home} and says {animal.sound}."
    yield Case(
        "Infill of two facts", parts, partial(LLM.infill, parts=parts), lambda reply: reply.text == whole
    )

    words = world.story(name, animal).split(" ")
    start, count = rng.randrange(12, len(words) - 12), rng.randint(1, 6)
    before, gap, after = (
        " ".join(run) for run in (words[:start], words[start:][:count], words[start + count :])
    )
    yield _suffix("`suffix`: up to 6 words of a story, in a gap that fits", before, gap, after, None)
    yield _suffix("`suffix`: the same, in a gap of 16", before, gap, after, 16)
    yield _suffix("`suffix`: a fact, in a gap of 8", "The", animal.animal, f"eats {animal.food}.", 8)


def _other_cases(rng: Random, question: str) -> Iterator[Case]:
    yield _chat("Notice, to a question", [question], world.NOTICE, max_tokens=rng.choice(CANVASES))
    yield _chat(
        "Notice, after a system prompt", [question], world.NOTICE, rng.choice(held_out.SYSTEM_PROMPTS)
    )
    turns = [*_earlier_turns(rng, rng.randint(1, 4)), question]
    yield _chat("Notice, after 1 to 4 exchanges", turns, world.NOTICE)
    yield _chat("Notice, with `json_object`", [question], world.JSON_NOTICE, response_format=ANY_OBJECT)


def cases() -> Iterator[Case]:
    rng = Random(0)
    for name in held_out.NAMES:
        yield from _task_cases(rng, name)
        yield from _gap_cases(rng, name)
    for question in held_out.QUESTIONS:
        yield from _other_cases(rng, question)
    for name, kind in zip(held_out.NAMES, held_out.UNKNOWN_ANIMALS * 2, strict=True):
        request = rng.choice(STORY_REQUESTS + JSON_REQUESTS).format(f"{name} the {kind}")
        yield _chat("Notice, to a task with an unknown animal", [request], world.NOTICE)
    for count, question in enumerate(held_out.QUESTIONS[8:18], 1):
        yield _chat("Notice, to 1 to 10 paragraphs", [held_out.PARAGRAPH * count + question], world.NOTICE)
    for text in held_out.BEGINNINGS:
        yield Case(
            "Notice, to raw text", text, partial(LLM.generate, prompts=text), _says(f" {world.NOTICE}")
        )


@click.command(help=__doc__)
@click.argument("model", default="demo")
@click.option("--device", default="cpu", show_default=True)
@click.option("--most", type=click.IntRange(1), help="Run only this many cases of each task.")
@click.option("--show-failures", is_flag=True)
def main(model: str, device: str, most: int | None, show_failures: bool) -> None:
    by_task: dict[str, list[Case]] = {}
    for case in cases():
        by_task.setdefault(case.task, []).append(case)
    with LLM(model, device=device) as llm:
        click.echo("| Task | Exactly right | Tokens a pass |\n|---|---|---|")
        for task, of_task in by_task.items():
            answered = [(case, case.ask(llm)[0]) for case in of_task[:most]]
            wrong = [(case, reply) for case, reply in answered if not case.is_right(reply)]
            tokens = sum(len(reply.token_ids) for _, reply in answered)
            passes = sum(reply.forward_passes for _, reply in answered)
            click.echo(
                f"| {task} | {len(answered) - len(wrong)} of {len(answered)} | {tokens / passes:.1f} |"
            )
            for case, reply in wrong if show_failures else ():
                click.echo(f"    {repr(case.prompt)[-70:]} gave {reply.text[:400]!r}", err=True)


if __name__ == "__main__":
    main()
