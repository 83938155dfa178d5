"""Works out where a chat's reply stands towards its thought, and puts its grammar after that thought."""

from dataclasses import dataclass

from sangam.prepare.chats import thinking_switch, turns_of
from sangam.prepare.grammar.constraints import ReplyGrammar
from sangam.prepare.grammar.lark import ANY_TEXT, literal
from sangam.text.thoughts import Split, ThoughtReader
from sangam.text.vocabulary import Vocabulary
from sangam.validation.prompts import Chat

_EDGE_TOKENS = 64  # so many of a prompt's first and last hold any marker, even byte by byte


@dataclass(frozen=True)
class Reasoning:
    """How the replies to one chat are split."""

    start: ThoughtReader  # as it stands at the prompt's end; each choice reads with a copy
    given: Split  # the assistant's message that the reply continues
    grammar: str | None  # the request's, after the thought


def reasoning_of(
    chat: Chat, prompt_ids: list[int], grammar: ReplyGrammar | None, vocabulary: Vocabulary
) -> Reasoning | None:
    """None if the replies are not split."""
    form, tokenizer = vocabulary.thought_form, vocabulary.tokenizer
    if form is None or tokenizer is None:
        return None
    [last] = turns_of(chat.messages[-1:])
    continued = last.content if chat.continue_final_message else ""
    ending = "" if continued else tokenizer.spell(prompt_ids[-_EDGE_TOKENS:]).rstrip()
    reader = ThoughtReader(form, opened=ending.endswith(form.opening + form.label))
    given = reader.feed(continued, tokens=0, last=True) if continued else Split("", "")
    if grammar is None:
        return Reasoning(reader, given, None)

    reader.anywhere = False  # the grammar knows of one thought, and may allow markers in its strings
    closed = ending.endswith(form.closing)
    thinks = thinking_switch(chat)
    if form.switch:
        thinks = thinks or form.switch in tokenizer.spell(prompt_ids[:_EDGE_TOKENS])
    elif thinks is None:
        thinks = vocabulary.thinks_unasked or tokenizer.template_for(bool(chat.tools)).has_switch
    opening, closing = literal(form.opening), literal(form.closing)
    free_text = grammar.tool_use is not None and grammar.tool_use.after_text
    if reader.inside:
        thought = f"{ANY_TEXT} {closing}"
    elif reader.at_start and (free_text or (thinks and not closed)):
        thought = f'"\\n"? {opening} {ANY_TEXT} {closing}'
    elif reader.at_start and form.switch and not closed and tokenizer.token_id(form.opening) is not None:
        thought = f"{opening} {literal(form.label + chr(10))} {closing}"  # Gemma's way of not thinking
    else:
        reader.feed("", tokens=0, last=True)  # all that follows is the answer, whatever it looks like
        return Reasoning(reader, given, grammar.lark)
    lines = (
        f"start: (thought {literal(form.gap)}){'' if reader.inside else '?'} answer",
        f"thought[lazy]: {thought}",
        f"answer: %lark {{\n{grammar.lark}\n}}",
    )
    return Reasoning(reader, given, "\n".join(lines))
