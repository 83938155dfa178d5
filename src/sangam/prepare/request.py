"""A request as every entry point hands it over, and each of its choices once prepared."""

from dataclasses import dataclass, field
from typing import Any

from sangam.core.request.decoding import Decoding
from sangam.params import SamplingParams
from sangam.prepare.gap import Gap
from sangam.prepare.grammar.tools import ToolUse
from sangam.prepare.reasoning import Reasoning


@dataclass(slots=True)
class GenerationRequest:
    """What HTTP, a batch file, the terminal chat and Python all reduce a request to."""

    form: str  # the field that holds the prompt: prompt, messages or infill
    prompt: Any  # by `form`: a list of texts and lists of token ids, a `Chat`, or texts and gap lengths
    fields: dict[str, Any]  # those of `SamplingParams` that the request set
    stream: bool = False
    encoded: bool = False  # `prompt` is instead a list of what `PromptEncoder` made
    names: dict[str, str] = field(default_factory=dict)  # the client's name for a field, for use in errors
    dry: bool = False  # with `choose_length` or `echo`: it asks for no tokens at all


@dataclass(frozen=True, slots=True)
class PreparedChoice:
    """One reply to one prompt, checked and ready to start."""

    prompt_ids: list[int]
    decoding: Decoding  # with `prompt_ids`, all that the workers get
    params: SamplingParams  # with the server's defaults
    infill: bool
    echo: str  # the text with which the reply begins
    tool_use: ToolUse | None
    reasoning: Reasoning | None = None  # None if the reply is not split
    gap: Gap | None = None  # with `choose_length`. `decoding` is then that of the longest filling
