"""Gives each request on a worker its method."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sangam.core.request.decoding import MethodName
from sangam.core.request.methods.base import Grammar, Method
from sangam.core.request.methods.denoise import Denoise
from sangam.core.request.methods.edit import Edit, EditWithIndels
from sangam.core.request.methods.nemotron import Seeded, SelfSpeculation
from sangam.core.request.state import RequestState

_METHODS: Mapping[MethodName, type[Method]] = {
    "edit": Edit,
    "denoise": Denoise,
    "seeded": Seeded,
    "speculate": SelfSpeculation,
}


@dataclass(frozen=True)
class Methods:
    """What the methods need from their worker."""

    grammar_of: Callable[[RequestState], Grammar | None] = lambda _: None
    forced_commits: tuple[int, int] | None = None  # from --tokens-per-pass
    draft_adapter: int = 0  # the one that comes with the model, for self-speculation's drafts
    deterministic: bool = False  # no method may learn of the worker's load, which would change its passes

    def begin(self, state: RequestState) -> Method:
        method = EditWithIndels if state.decoding.edit_tokens else _METHODS[state.decoding.method]
        return method(state, self.grammar_of(state), self.forced_commits, self.draft_adapter)
