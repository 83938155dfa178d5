"""Asks llguidance what a grammar allows, over a real vocabulary and with no model."""

import functools
import random

from oracle_requests import FOLDERS

from sangam import SamplingParams
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.prepare.grammar.constraints import build_grammar, take_constraint
from sangam.text.grammar import Grammars
from sangam.text.vocabulary import load_vocabulary


def grammar_of_format(response_format):
    grammar = build_grammar(take_constraint(SamplingParams(response_format=response_format).given(), {}))
    return grammar and grammar.lark


class Judge:
    def __init__(self, model: str) -> None:
        vocabulary = load_vocabulary(open_checkpoint(Settings(model=str(FOLDERS.get(model, model)))))
        self.tokenizer = vocabulary.tokenizer
        self.grammars = Grammars(lambda: vocabulary)
        self._spelled = [self.tokenizer.to_bytes([token], True) for token in range(vocabulary.size)]

    def accepts(self, grammar: str, text: str) -> bool:
        """Whether the grammar takes the tokens that a model would write for this text."""
        self.grammars.check(grammar, "grammar")
        matcher = self.grammars.matcher(grammar)
        return matcher.consume_tokens(self.tokenizer.encode_continuation(text)) and matcher.is_accepting()

    def sentences(self, grammar: str, count: int) -> list[str]:
        """Random ones, which lean towards closing what they open."""
        self.grammars.check(grammar, "grammar")
        weights = [60 if text in (b'"', b"}", b"]", b",", b"@", b".", b"_") else 1 for text in self._spelled]
        draw, found = random.Random(0), []
        while len(found) < count:
            matcher, token_ids = self.grammars.matcher(grammar), []
            while len(token_ids) < 400 and not matcher.is_stopped():
                if matcher.is_accepting() and draw.random() < 0.5:
                    break
                bias = matcher.compute_logit_bias()
                allowed = [token for token, text in enumerate(self._spelled) if text and bias[token]]
                if not allowed:
                    break
                token_ids += draw.choices(allowed, [weights[token] for token in allowed])
                assert matcher.consume_token(token_ids[-1]), matcher.get_error()
            assert not matcher.is_error(), matcher.get_error()
            if matcher.is_accepting():
                found.append(self.tokenizer.spell(token_ids))
        return found


judge_of = functools.cache(Judge)
