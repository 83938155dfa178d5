"""`make_plan` picks the question from what was given, and `Plan` words the answer."""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Literal

from sangam.bench.report import Target, targets_of
from sangam.bench.settings import LoadSettings
from sangam.bench.sweep import STEADY_TARGETS
from sangam.bench.words import labelled, tabulated
from sangam.core.errors import ConfigError
from sangam.core.settings import flag_of
from sangam.sim.plan.sample import FEWEST_REQUESTS_A_WORKER, SLICE, TraceSample
from sangam.sim.plan.search import MOST_GPUS, Search
from sangam.sim.plan.trials import Result
from sangam.sim.pool import Pool
from sangam.sim.setup import Setup
from sangam.text.terminal import printable

FORMAT_VERSION = 1
_CHOSEN = ("layout", "token_budget", "overflow_threshold")  # the settings that a plan chooses

Question = Literal["lowest latency", "highest rate", "fewest GPUs"]


@dataclass(frozen=True)
class Plan:
    question: Question
    setup: Setup
    load: LoadSettings
    requests: int  # of each run
    ranking: Sequence[Result]
    notes: Sequence[str]

    @property
    def targets(self) -> list[Target]:
        return list(filter(None, targets_of(self.load)))

    @property
    def gpus(self) -> int:
        return self.ranking[0].workers * self.setup.settings.tensor_parallel_size

    def command(self, result: Result) -> str:
        changed = self.setup.serve_flags()
        causal = self.setup.usual_decoding().causal  # then the server's default also depends on its memory
        if changed.get("max_model_len") == self.setup.servers_max_model_len and not causal:
            del changed["max_model_len"]
        words = ["sangam", "serve", self.setup.profile.checkpoint, *self.setup.profile.serve_flags]
        for name, value in (result.recipe.settings(result.workers) | changed).items():
            if value is not None:
                words += [flag_of(name)] if value is True else [flag_of(name), str(value)]
        return printable(shlex.join(words))

    def to_json(self) -> str:
        best, (target, ttft_target) = self.ranking[0], targets_of(self.load)
        fields = {
            "version": FORMAT_VERSION,
            "question": self.question,
            "model": self.setup.model,
            "profile": self.setup.profile_name,
            "hardware": self.setup.profile.device,
            "estimated": self.setup.estimated,
            "tokens_per_pass": self.setup.profile.tokens_per_pass,
            "workload": self.load.workload_name,
            "trace": self.load.trace and str(self.load.trace),
            "requests": self.requests,
            "seed": self.load.seed,
            "target": target and asdict(target),
            "ttft_target": ttft_target and asdict(ttft_target),
            "gpus": self.gpus,
            **self._entry(best),
            "ranking": list(map(self._entry, self.ranking)),
            "notes": self.notes,
        }
        return json.dumps(fields, indent=2, allow_nan=False)

    def to_text(self) -> str:
        best, profile, metric = self.ranking[0], self.setup.profile, self.load.target_metric
        about = [
            ("Model", f"{self.setup.model} (simulated)"),
            ("Profile", f"{self.setup.profile_name}, {profile.tokens_per_pass} tokens a pass"),
            ("Hardware", profile.device),
            ("Load", f"{self.load.workload_name or self.load.trace}, {self.requests:,} requests a run"),
            *(("Target", str(target)) for target in self.targets),
            ("GPUs", f"{self.gpus}" + (", the fewest found" if self.question == "fewest GPUs" else "")),
            ("Ranked by", "highest rate" if self.question == "highest rate" else metric),
        ]
        rows = [["layout", "tau", "theta", "rate", "mean s", "p50 s", "p99 s", f"TTFT {metric} s", "verdict"]]
        for result in self.ranking:
            settings = result.recipe.settings(result.workers)
            chosen = [str(settings.get(name, "-") or "default") for name in _CHOSEN]
            figures = *astuple(result.latency_s), getattr(result.ttft_s, metric)
            latencies = [f"{seconds:.2f}" for seconds in figures]
            rows.append([*chosen, f"{result.rate:.4g}", *latencies, self._verdict(result)])
        notes = labelled([("Note", note) for note in self.notes])
        return "\n\n".join(filter(None, [labelled(about), tabulated(rows), notes, self.command(best)]))

    def _verdict(self, result: Result) -> str:
        if not result.keeps_up:
            return "overloaded"
        return "keeps up" if not self.targets else "met" if result.meets else "missed"

    def _entry(self, result: Result) -> dict[str, Any]:
        return {
            **dict.fromkeys(_CHOSEN),
            **result.recipe.settings(result.workers),
            "rate": result.rate,
            "latency_s": asdict(result.latency_s),
            "ttft_s": asdict(result.ttft_s),
            "keeps_up": result.keeps_up,
            "target_met": result.meets if self.targets else None,
            "untested_transfers": result.recipe.moves_kv,
            "command": self.command(result),
        }


def make_plan(
    setup: Setup, load: LoadSettings, pool: Pool, log: Callable[[str], None], colocated: bool = False
) -> Plan:
    """`setup.settings.gpus` is how many there are, if that is known. `colocated` rules out other layouts."""
    gpus, rate = setup.settings.gpus, load.rate
    if gpus is not None and gpus > MOST_GPUS:
        raise ConfigError(f"--gpus must be at most {MOST_GPUS} in a plan, not {gpus}")
    ranks = setup.settings.tensor_parallel_size
    if gpus is not None and gpus % ranks:
        raise ConfigError(f"--gpus {gpus} is not a multiple of --tensor-parallel-size {ranks}")
    if rate == math.inf:
        raise ConfigError("--rate must be finite; for the highest rate, leave it out and give --gpus")
    if not load.has_target and None in (gpus, rate):
        raise ConfigError("give two or more of --gpus, --rate and a target (--latency-target, --ttft-target)")
    sample = TraceSample(load, setup)
    setup = setup.but(gpus=None, max_model_len=sample.max_model_len)
    search = Search(setup, sample, pool, log, moves_kv=not colocated)

    question: Question
    if gpus is not None and rate is not None:
        question, ranking = "lowest latency", search.at_rate(gpus // ranks, rate)
    elif gpus is not None:
        question, ranking = "highest rate", search.highest_rate(gpus // ranks)
    elif rate := rate or sample.own_rate:
        question, ranking = "fewest GPUs", search.fewest_workers(rate)
    else:
        raise ConfigError("give --gpus or --rate, since these rows have no rate of their own")
    best = ranking[0]
    requests, notes = len(sample.long(best.workers)), [*setup.notes, *sample.notes]
    if load.trace is not None and requests < sample.rows:
        notes.append(f"Only the first {requests:,} of {sample.rows:,} rows were run; see --requests.")
    if requests < FEWEST_REQUESTS_A_WORKER * best.workers:
        notes.append(f"{requests:,} requests are too few to show a steady state: raise --requests.")
    elif best.meets and (span_s := requests / best.rate) < STEADY_TARGETS * (best.latency_s.p99 or 0):
        notes.append(f"A run of {span_s:.0f} s is too short for a queue to build: raise --requests.")
    if not best.meets:
        notes.append("No setting tried is good enough. Leave out --gpus to find how many are needed.")
    if best.recipe.moves_kv:
        notes += _transfer_notes(setup, ranking, question)
    return Plan(question, setup, replace(load, rate=rate), requests, ranking, notes)


def _transfer_notes(setup: Setup, ranking: Sequence[Result], question: Question) -> list[str]:
    """What the best layout assumes about moving KV, and what can be had without."""
    speed, workers = setup.profile.link_bytes_per_s / 1e9, ranking[0].workers
    gpus = workers * setup.settings.tensor_parallel_size
    safe = next(result for result in ranking if not result.recipe.moves_kv)
    layout = safe.recipe.settings(workers)["layout"]
    if not safe.meets:
        without = f"{layout} moves no KV, but is not good enough"
    elif question == "highest rate":
        without = f"{layout} moves no KV, and reaches {safe.rate:.4g} requests/s"
    else:
        without = f"{layout} moves no KV, and is good enough too"
    return [
        "This answer rests on untested transfers: Sangam has never moved KV between two GPUs.",
        f"KV is taken to move at {speed:g} GB/s{', between hosts too' * (gpus > SLICE)}; see --link-speed.",
        f"{without}. --colocated plans without transfers.",
    ]
