"""Runs lm-eval's tasks against a model in this process or on a server."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from hashlib import sha256
from itertools import groupby, product
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from lm_eval.api.model import LM
from lm_eval.evaluator import simple_evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from sangam.async_llm import AsyncLLM
from sangam.bench.progress import to_stderr
from sangam.cli.chat.backends import LocalModel, RemoteModel
from sangam.cli.eval.answers import Answered, AnswerSource, AnswerStore, Body
from sangam.cli.eval.report import EvalRow, rows_of
from sangam.cli.eval.settings import EvalSetting
from sangam.core.errors import ConfigError
from sangam.llm import LoopThread
from sangam.prepare.decoding import DEFAULT_MAX_TOKENS
from sangam.protocol.formats import COMPLETIONS
from sangam.protocol.likelihood import LIKELIHOOD
from sangam.text.checks import quote

ANSWERS = "answers.sqlite"


class Evaluation:
    def __init__(
        self, tasks: list[str], include_path: str | None, task_options: Body, concurrency: int, output: Path
    ) -> None:
        self._tasks = [task.strip() for task in tasks]
        self._options, self._concurrency, self._output = task_options, concurrency, output
        self._manager = TaskManager(include_path=include_path, include_defaults=False)
        if not set(self._tasks) <= set(self._manager.all_subtasks):  # lm-eval's own take seconds to list
            self._manager = TaskManager(include_path=include_path)
        if unknown := [task for task in self._tasks if task not in self._manager.all_tasks]:
            raise ConfigError(f"--tasks: lm-eval has no task {quote(unknown[0])}; see --include-path")

    def run(self, settings: Sequence[EvalSetting], url: str | None, api_key: str | None) -> list[EvalRow]:
        """Neighbouring settings that differ only in request fields share one loaded model."""
        rows = []
        with closing(AnswerStore(self._output / ANSWERS)) as store:
            for model, sharing in groupby(settings, lambda setting: setting.model):
                backend = LocalModel(AsyncLLM(**model)) if url is None else RemoteModel(url, api_key)
                with closing(LoopThread(backend.close)) as loop:
                    loop.call(backend.start)
                    served = loop.call(backend.status)
                    if "fingerprint" not in served:
                        raise ConfigError(f"{url} does not say what it serves: it is too old a Sangam")
                    for setting, task in product(sharing, self._tasks):
                        to_stderr(f"{task}, with {setting.name}")
                        own = f"{served['fingerprint']} {url} {self._concurrency} {task} {setting.name}"
                        source = AnswerSource(backend.post, served["weight_version"], own, self._concurrency)
                        answer = partial(store.answer, source)
                        asker = _Asker(setting, partial(loop.call, backend.post), partial(loop.call, answer))
                        rows += rows_of(setting.name, task, self._evaluate(asker, task), asker.answered)
        return rows

    def _evaluate(self, asker: "_Asker", task: str) -> dict[str, Body]:
        try:
            outcome = simple_evaluate(
                asker, tasks=[task], task_manager=self._manager, torch_random_seed=None, **self._options
            )
        except (ValueError, ImportError, TemplateError) as error:  # a fault of the task, or of an option
            raise ConfigError(f"{task}: {error}") from None
        return dict(outcome["results"])


def _seeded(fields: Body, request: Any, repeat: int = 0) -> Body:
    """Each question gets draws of its own, or their errors would not average out. Its choices share them."""
    digest = sha256(repr((fields["seed"], request.doc_id, repeat)).encode()).digest()
    return fields | {"seed": int.from_bytes(digest[:8])}


class _Asker(LM):  # type: ignore[misc]
    """lm-eval's view of the model under one setting."""

    tokenizer_name = "sangam"

    def __init__(
        self,
        setting: EvalSetting,
        post: Callable[[str, Body], Body],
        answer: Callable[[str, list[Body]], list[Answered]],
    ) -> None:
        super().__init__()
        self.answered: list[Answered] = []
        self._setting, self._post, self._answer = setting, post, answer
        self._templated = False

    def apply_chat_template(self, chat_history: list[Body], add_generation_prompt: bool = True) -> str:
        self._templated = True
        chat: Body = {"messages": chat_history, "add_generation_prompt": add_generation_prompt}
        tokens = self._post("/tokenize", chat | {"continue_final_message": not add_generation_prompt})[
            "tokens"
        ]
        return str(self._post("/detokenize", {"tokens": tokens})["prompt"])

    def generate_until(self, requests: list[Any]) -> list[str]:
        bodies, repeats = [], Counter[int]()
        for request in requests:  # a task with `repeats` gives the same object again
            bodies.append(_seeded(self._completion(*request.args), request, repeats[id(request)]))
            repeats[id(request)] += 1
        return [response["choices"][0]["text"] for response in self._ask(COMPLETIONS, bodies)]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        responses = self._ask(LIKELIHOOD, [self._scoring(one, *one.args) for one in requests])
        return [(response["logprob"], bool(response["is_greedy"])) for response in responses]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        responses = self._ask(LIKELIHOOD, [self._scoring(one, "", *one.args) for one in requests])
        return [response["logprob"] for response in responses]

    def _completion(self, prompt: str, options: Body) -> Body:
        body, own = dict(normalize_gen_kwargs(options, DEFAULT_MAX_TOKENS)), self._setting.completion
        del body["do_sample"]  # `temperature` now says it
        body["stop"], most = body.pop("until"), body.pop("max_gen_toks")
        if not own.keys() & {"gen_length", "max_new_tokens"}:  # or the rest of that canvas would be cut off
            body["max_tokens"] = most
        return body | {"prompt": prompt, "add_special_tokens": not self._templated} | own

    def _scoring(self, request: Any, context: str, continuation: str) -> Body:
        """Any white space at the context's end is scored, as lm-eval's own models score it.

        A chat template's is not, since no model was trained with part of its template masked.
        """
        prompt = context if self._templated else context.rstrip()
        body = {"prompt": prompt, "continuation": context[len(prompt) :] + continuation}
        return _seeded(body | {"add_special_tokens": not self._templated} | self._setting.likelihood, request)

    def _ask(self, route: str, bodies: list[Body]) -> list[Body]:
        answered = self._answer(route, bodies)
        self.answered += answered
        return [one.response for one in answered]
