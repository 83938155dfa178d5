"""How many requests each run of a plan gets. A simulation's cost goes by blocks, so the sizes do too."""

import math
import random
from dataclasses import replace

from sangam.bench.load import Load, Request
from sangam.bench.settings import LoadSettings
from sangam.bench.trace import WORKLOAD_CANVAS, Trace, load_workload, read_trace
from sangam.core.errors import ConfigError
from sangam.core.request.decoding import Decoding
from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.sim.setup import DEFAULT_MAX_MODEL_LEN, Setup

SLICE = 8  # the most workers of a short run
FEWEST_REQUESTS_A_WORKER = 48  # or a run would be mostly its start, when the server is still filling

_BLOCKS_A_WORKER = 2500  # of a long run, up to SLICE workers
_FEWEST_BLOCKS_A_WORKER = 640  # which is about 40 s of a busy H100
_FEWEST_CAUSAL_BLOCKS_A_WORKER = 5000  # about 30 s, or filling the server would pass for a growing backlog
_FEWEST_WORKERS = 4  # fewer get as many blocks as these
_FEWEST_REQUESTS = 128
_SHORT_RUN = 6  # times shorter


class TraceSample:
    def __init__(self, settings: LoadSettings, setup: Setup) -> None:
        if name := settings.workload_name:
            trace = Trace(load_workload(name))
            settings = replace(settings, gen_length=settings.gen_length or WORKLOAD_CANVAS[name])
        else:
            options = {key: getattr(settings, key) for key in ("time_unit", "date_order", "tokenizer")}
            trace = read_trace(settings.trace or "", **options)
        requests = Load(LoadSettings(gen_length=settings.gen_length), Trace(trace.rows)).requests()
        decoding, self.max_model_len = setup.usual_decoding(), setup.settings.max_model_len
        lengths = [_length(each, decoding) for each in requests]
        if self.max_model_len is None and not decoding.causal:  # the server's default may not hold the rows
            needed = max((length for length in lengths if length <= DEFAULT_MAX_MODEL_LEN), default=0)
            self.max_model_len = max(setup.servers_max_model_len, needed)
        capacity = setup.but(max_model_len=self.max_model_len).capacity("colocated")
        limit = capacity.guided_length if decoding.cfg_scale else capacity.max_length
        fitting = [each for each, length in zip(requests, lengths, strict=True) if length <= limit]
        if not fitting:
            raise ConfigError(f"every row is over {limit:,} tokens with its canvas; raise --max-model-len")
        rows = [row for row, length in zip(trace.rows, lengths, strict=True) if length <= limit]
        span_s = rows[-1].arrival_s - rows[0].arrival_s
        if not span_s:
            random.Random(settings.seed).shuffle(rows)  # a run may take only the first of them

        self.settings, self.rows = settings, len(rows)
        # A block-causal model runs many more requests at once, so that few would be a mere burst.
        self._short_run = _SHORT_RUN // 2 if decoding.causal else _SHORT_RUN
        self._fewest_blocks = _FEWEST_CAUSAL_BLOCKS_A_WORKER if decoding.causal else _FEWEST_BLOCKS_A_WORKER
        self.own_rate = (len(rows) - 1) / span_s if span_s and not name else None
        self._trace = Trace(rows, timed=span_s > 0)
        self._blocks_a_request = sum(_blocks(each.max_tokens) for each in fitting) / len(fitting)
        self.notes = list(trace.notes)
        if too_long := len(requests) - len(fitting):
            if limit == self.max_model_len != setup.settings.max_model_len:  # it would have been raised
                limit = DEFAULT_MAX_MODEL_LEN
            self.notes.append(
                f"{too_long:,} of {len(requests):,} rows are over {limit:,} tokens with their canvas. "
                "The server would refuse them, so they are left out; see --max-model-len."
            )
        if clipped := sum(each.clipped for each in fitting):
            self.notes.append(f"{clipped:,} outputs were cut to the canvas; see --gen-length.")

    def long(self, workers: int) -> Load:
        return self._load(self._requests(workers, self._fewest_blocks))

    def short(self, workers: int) -> Load:
        requests = self._requests(min(workers, SLICE), _FEWEST_BLOCKS_A_WORKER)
        return self._load(max(requests // self._short_run, min(requests, _FEWEST_REQUESTS // 2)))

    def _requests(self, workers: int, fewest_blocks: int) -> int:
        blocks = max(_BLOCKS_A_WORKER * min(max(workers, _FEWEST_WORKERS), SLICE), fewest_blocks * workers)
        fewest = max(_FEWEST_REQUESTS, FEWEST_REQUESTS_A_WORKER * workers)
        return self.settings.requests or max(math.ceil(blocks / self._blocks_a_request), fewest)

    def _load(self, requests: int) -> Load:
        if (period := self.settings.requests_a_swing) and not self.settings.requests:
            requests = math.ceil(requests / period) * period  # part of a swing would miss its peak or trough
        return Load(replace(self.settings, requests=requests), self._trace)


def _blocks(tokens: int) -> int:
    return -(-tokens // USUAL_BLOCK)


def _length(request: Request, decoding: Decoding) -> int:
    """Its prompt and its canvas, which ends with a block unless the blocks float."""
    block = 1 if decoding.floating else decoding.block_length
    lead = request.prompt_tokens % block if decoding.causal else 0
    return request.length + -(lead + request.gen_length) % block
