"""Runs a step on the device: one forward over the packed rows, then the sampler.

`launch` only queues work. The step's one synchronization is in `PendingResult.wait`.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from sangam.core.request.decoding import Decoding, TokenScore
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import Capacity
from sangam.core.step import NewSequence, Step, StepResult
from sangam.engine.branches import BranchRunner, PendingBranches
from sangam.engine.graphs import Graphed
from sangam.engine.guidance import guide, with_twins
from sangam.engine.inputs import HeadInputs, TrunkInputs, adapter_of
from sangam.engine.logits_processing import LogitsProcessor, ProcessedPass, needs_processing
from sangam.engine.packing import to_host
from sangam.engine.predictions import PendingPredictions
from sangam.engine.scoring import ScoredPass
from sangam.engine.slots import SlotTables
from sangam.models.sizes import LOGIT_ROWS, graph_sizes
from sangam.models.transformer import Transformer
from sangam.text.grammar import Grammars

# A prefill's KV can be sent layer by layer only if the step runs eagerly. Below this many rows the kernel
# launches would take longer than the step, so it is faster to replay a graph and send all the KV afterwards.
_MIN_STREAMED_ROWS = 512
_MOST_GRAPHED_CANDIDATES = 2048  # the head has few kernels to launch, and padding it is dear
_ONE_TOKEN = Decoding(gen_length=1, max_tokens=1, block_length=1)
_PROCESSED_EXAMPLES = (  # between them they load the kernels that logits processing uses
    replace(_ONE_TOKEN, logit_bias=((0, 1.0),), presence_penalty=1.0, repetition_penalty=2.0, logprobs=1),
    replace(_ONE_TOKEN, temperature=1.0, tempered_confidence=True, confidence="margin"),
)


@dataclass(frozen=True)
class PendingResult:
    """A step that has been launched."""

    _tokens: Tensor
    _done: torch.cuda.Event | None
    _processed: Sequence[ProcessedPass | ScoredPass]
    _predictions: PendingPredictions | None = None
    _branches: PendingBranches | None = None

    def wait(self) -> StepResult:
        """Wait for the device. A request with a grammar can have its next pass only after this call."""
        if self._done is not None:
            self._done.synchronize()
        tokens = self._tokens.tolist()
        scores: dict[int, list[TokenScore]] = {}
        failures: dict[int, str] = {}
        predictions = self._predictions.read() if self._predictions else {}
        for processed in self._processed:
            processed.finish(tokens, scores, failures, predictions)
        return StepResult(
            tokens, scores, failures, predictions, self._branches.read() if self._branches else {}
        )


class Runner:
    def __init__(
        self,
        model: Transformer,
        pools: list[Tensor],
        capacity: Capacity,
        token_limit: int,
        grammars: Grammars,
        scratch_rows: int = 0,
    ) -> None:
        self.model = model
        self.slots = slots = SlotTables(pools, capacity, scratch_rows)
        self.branches = BranchRunner(model, slots, token_limit) if scratch_rows else None
        self._capacity = capacity
        self._token_limit = token_limit
        self._processor = LogitsProcessor(model.kernels, slots, model.spec.mask_id, token_limit, grammars)
        self._processed: Sequence[ProcessedPass | ScoredPass] = ()
        self._guided: Step | None = None  # the step being launched, if it has twins
        self.samplers = self._processor.samplers  # the worker adds those of --sampler-file
        self._after_kv: Callable[[int], None] | None = None
        self._choice, self._committed = (slots.tokens.new_empty(capacity.step_rows) for _ in range(2))
        self._confidence = torch.empty(capacity.step_rows, dtype=torch.float32, device=pools[0].device)
        # DiffusionGemma and LLaDA2.2 also need each row's argmax, its probability and the entropy.
        self._summarizes = model.spec.method == "denoise" or model.spec.edit_tokens is not None
        self._summary = self._confidence.new_empty(capacity.step_rows * self._summarizes, 4)
        self._parts = [self._new_parts(adapters) for adapters in model.variants]

    def launch(self, step: Step, after_kv: Callable[[int], None] | None = None) -> PendingResult:
        """Queue a step. `after_kv(layer)` is called once the KV writes up to that layer are queued."""
        self.slots.add(step.new_sequences)
        self.slots.grow(step.new_pages)
        candidates = sum(len(pass_.candidates) for pass_ in step.passes.values())
        # Branches go first, since a prefill may share a page whose KV they make final.
        branches = self.branches.launch(step) if self.branches and step.branches else None
        if step.passes:
            self._launch_passes(step, candidates, after_kv)
        elif self.model.has_vocabulary:
            self._processor.prepare(step)  # it must hear of the new sequences
        processed, self._processed = self._processed, ()

        predictions = None
        if any(pass_.query for pass_ in step.passes.values()):
            outputs = self._choice, self._confidence, self._summary
            predictions = PendingPredictions(step, *(to_host(output[:candidates]) for output in outputs))
        if self.branches and step.kept and self.model.has_vocabulary:
            self.branches.keep_predictions(step, self._choice, self._confidence)
        tokens, done = to_host(self._committed[:candidates]), None
        if self._committed.is_cuda:
            done = torch.cuda.Event()
            done.record()
        return PendingResult(tokens, done, processed, predictions, branches)

    def _launch_passes(self, step: Step, candidates: int, after_kv: Callable[[int], None] | None) -> None:
        self.slots.write_queries(step)
        own, step = step, with_twins(step, self.slots) if step.guided else step
        rows = sum(len(pass_.rows) for pass_ in step.passes.values())
        streamed = after_kv is not None and (rows >= _MIN_STREAMED_ROWS or not self._choice.is_cuda)
        self._after_kv = after_kv if streamed else None
        passes = ((pass_, self.slots.sequences[slot].decoding) for slot, pass_ in step.passes.items())
        adapted = len(self._parts) > 1 and any(adapter_of(*one) for one in passes)
        trunk, head = self._parts[adapted]
        # A graph's tables have room for one pass for each slot.
        trunk.run(step, rows, may_replay=not streamed and len(step.passes) <= self.slots.count)
        if after_kv is not None and not streamed:
            after_kv(self.model.spec.layers - 1)
        if self.model.has_vocabulary:
            self._processed = self._processor.prepare(own)  # while the device runs the trunk
            eager = bool(self._processed)
        else:  # a graph pads the rows, so every rank must choose as rank 0 does
            eager = any(
                needs_processing(one, self.slots.sequences[slot].decoding)
                for slot, one in step.passes.items()
            )
        if candidates and step.guided:
            self._guided, candidates = step, sum(len(pass_.candidates) for pass_ in step.passes.values())
        if candidates:  # the head's tables also need a row for each pass that has no candidates
            head.run(step, max(candidates, len(step.passes)), may_replay=not (eager or step.guided))
            self._guided = None
        elif self.model.group is not None:
            # Once rank 0's step has ended, its pages may be given away, so no rank may still be writing KV.
            self.model.group.all_reduce(self._confidence[:1].zero_())

    def warm_up(self, graphs: bool, progress: Callable[[str], None]) -> None:
        """Compile every kernel and capture the graphs, so that no request waits for either."""
        progress("warming up the kernels")
        longest = self._capacity.prefill_rows if self._choice.is_cuda else 2
        for adapter in range(len(self._parts)):
            self.launch(self.example(longest, replace(_ONE_TOKEN, adapter=adapter))).wait()
        if not self._choice.is_cuda:
            return
        example = self.example(2)
        sizes = graph_sizes(self.model.spec, self._capacity.step_rows)
        trunks, heads = zip(*self._parts, strict=True)
        if graphs and self.model.kernels.capturable:
            progress(f"capturing CUDA graphs of {len(sizes)} sizes")
            gc.collect()  # freeing an old graph during a capture would spoil it
            for size in sizes:
                for part in trunks + heads * (size <= _MOST_GRAPHED_CANDIDATES):
                    self.slots.add(example.new_sequences)
                    part.capture(size, min(size, self._capacity.slots), example)
        else:
            self.slots.add(example.new_sequences)
            for size, trunk in product(sizes, trunks):
                trunk.run(example, size)
        for decoding in _PROCESSED_EXAMPLES:
            self.launch(self.example(2, decoding)).wait()
        self.launch(example).wait()

    def _new_parts(self, adapters: int) -> tuple[Graphed[TrunkInputs], Graphed[HeadInputs]]:
        shared = self.model.kernels, self.slots, self.model.spec, adapters
        return (
            Graphed(lambda rows, passes: TrunkInputs(rows, passes, *shared), self._run_trunk),
            Graphed(lambda rows, passes: HeadInputs(rows, passes, *shared), self._run_head),
        )

    def example(self, length: int, decoding: Decoding = _ONE_TOKEN) -> Step:
        """A prefill in the first slot and pages, which no request holds yet."""
        state = RequestState.begin([place % self._token_limit for place in range(length - 1)], decoding)
        pages = list(range(self._capacity.pages_for(length)))
        sliding = self._capacity.sliding
        window_pages = [page % sliding.pages for page in pages] if sliding else []
        seq = NewSequence(0, pages, decoding, state.prompt, state.canvas, window_pages=window_pages)
        return Step({0: PassBuilder(self.model.spec.shifted).next_pass(state)}, [seq])

    def _run_trunk(self, inputs: TrunkInputs) -> None:
        self.model.trunk(self.slots.tokens, inputs.rows, self.slots.kv_groups, self._after_kv)

    def _run_head(self, inputs: HeadInputs) -> None:
        model, spec = self.model, self.model.spec
        states = model.head(inputs.trunk_rows, inputs.attention, self.slots.kv, inputs.adapters)
        if not model.has_vocabulary:
            return
        if self._guided:
            states = guide(states, self._guided, self.slots)
        for start in range(0, len(states), LOGIT_ROWS):
            stop = min(start + LOGIT_ROWS, len(states))
            adapters = inputs.adapters and inputs.adapters._replace(first_row=start)
            raw = model.logits(states[start:stop], adapters)
            logits = model.kernels.cap_logits(raw, spec.logit_cap) if spec.logit_cap else raw
            rows = logits, inputs.candidates.rows(start, stop), spec.mask_id, self._token_limit
            model.kernels.choose(*rows, self._choice[start:stop], self._confidence[start:stop])
            for processed in self._processed:
                processed.revise(logits, start, inputs.candidates, self._choice, self._confidence)
            if spec.method == "denoise":
                model.kernels.summarize(*rows, self._summary[start:stop], raw)
                model.condition(raw, inputs.signal_rows[start:stop])
            elif self._summarizes:
                model.kernels.summarize(*rows, self._summary[start:stop], None)
        if spec.method == "denoise":
            outputs = inputs.signal_rows, self._choice, self._summary
            model.kernels.renoise(
                self.slots.tokens, inputs.candidates, *outputs, spec.vocab_size, inputs.canvas
            )
        model.kernels.commit(
            self.slots.tokens, inputs.candidates, self._choice, self._confidence, self._committed
        )
