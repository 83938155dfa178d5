"""Finds, by bisection, the schema keywords for which a grammar does not compile.

The compiler names only a place in the grammar, or dies. A keyword of a strict schema is reported with its
property, and any other is dropped.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection

from sangam.core.errors import RequestError
from sangam.prepare.grammar.constraints import ReplyGrammar
from sangam.prepare.grammar.keywords import Keyword

MAX_TRIALS = 24  # after which all the keywords that are still in doubt are dropped

# These are tried first, since they are worth most and are seldom at fault.
_STRUCTURE = {"type", "properties", "additionalProperties", "required", "items", "enum", "const", "$ref"}
_STRUCTURE |= {"anyOf", "oneOf", "allOf"}
_PREAMBLE = re.compile(r"`grammar` cannot be enforced: |at \d+\(\d+\): |failed to compile JSON schema: ")


async def compilable(grammar: ReplyGrammar, check: Callable[[ReplyGrammar], Awaitable[None]]) -> ReplyGrammar:
    """The grammar, or as much of it as passes `check`, which raises for one that does not compile."""
    try:
        await check(grammar)
        return grammar
    except RequestError as error:
        if not grammar.keywords:
            raise
        fault = error
    trials = 0

    async def tried(dropped: Collection[Keyword]) -> ReplyGrammar | RequestError:
        nonlocal trials
        trials += 1
        try:
            smaller = await asyncio.to_thread(grammar.without, set(dropped))
            assert smaller is not None
            await check(smaller)
        except RequestError as error:
            return error
        return smaller

    doubtful = sorted(grammar.keywords, key=lambda one: (not one.source.strict, one.name not in _STRUCTURE))
    if isinstance(best := await tried(doubtful), RequestError):
        raise best  # no schema is to blame
    # The first `sound` doubtful compile together, and the first `faulty` do not.
    culprits: list[Keyword] = []
    sound, faulty = 0, len(doubtful)
    while trials < MAX_TRIALS or doubtful[sound].source.strict:
        if faulty == sound + 1:
            culprit = doubtful.pop(sound)
            if culprit.source.strict:
                cause = f"its `{culprit.name}` does not compile ({_PREAMBLE.sub('', str(fault)).rstrip(':')})"
                raise culprit.source.unenforceable(cause, grammar.keywords[culprit])
            culprits.append(culprit)
            count = faulty = len(doubtful)
        else:
            structure = sum(one.name in _STRUCTURE for one in doubtful[sound:faulty])
            count = sound + structure if 0 == sound < structure < faulty else (sound + faulty) // 2
        if isinstance(outcome := await tried(culprits + doubtful[count:]), RequestError):
            fault, faulty = outcome, count
        else:
            best, sound = outcome, count
        if sound >= faulty:
            break
    return best
