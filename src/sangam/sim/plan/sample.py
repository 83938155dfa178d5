"""How many requests each run of a plan gets. A simulation's cost goes by blocks, so the sizes do too."""

import math
import random
from dataclasses import replace

from sangam.bench.load import Load, Request
from sangam.bench.settings import LoadSettings
from sangam.bench.trace import WORKLOAD_CANVAS, Trace, load_workload, read_trace
from sangam.core.errors import ConfigError
from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.sim.setup import DEFAULT_MAX_MODEL_LEN, Setup

SLICE = 8  # the most GPUs of a short run
FEWEST_REQUESTS_A_GPU = 48  # or a run would be mostly its start, when the server is still filling

_BLOCKS_A_GPU = 2500  # of a long run, up to SLICE GPUs
_FEWEST_BLOCKS_A_GPU = 640  # which is about 40 s of a busy H100
_FEWEST_GPUS = 4  # fewer get as many blocks as these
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
        max_model_len, causal = setup.settings.max_model_len, setup.usual_decoding().causal
        limit = min(max_model_len or DEFAULT_MAX_MODEL_LEN, setup.settings.kv_cache_tokens or math.inf)
        if causal:  # its context is as long as memory allows, and costs nothing until it is used
            limit = setup.capacity("colocated").max_length
        fitting = [each for each in requests if _length(each) <= limit]
        if not fitting:
            raise ConfigError(f"every row is over {limit:,} tokens with its canvas; raise --max-model-len")
        rows = [row for row, each in zip(trace.rows, requests, strict=True) if _length(each) <= limit]
        span_s = rows[-1].arrival_s - rows[0].arrival_s
        if not span_s:
            random.Random(settings.seed).shuffle(rows)  # a run may take only the first of them

        self.settings, self.rows = settings, len(rows)
        self.own_rate = (len(rows) - 1) / span_s if span_s and not name else None
        needed = None if causal else max(setup.servers_max_model_len, *map(_length, fitting))
        self.max_model_len = max_model_len or needed
        self._trace = Trace(rows, timed=span_s > 0)
        self._blocks_a_request = sum(_blocks(each.max_tokens) for each in fitting) / len(fitting)
        self.notes = list(trace.notes)
        if too_long := len(requests) - len(fitting):
            self.notes.append(
                f"{too_long:,} of {len(requests):,} rows are over {limit:,} tokens with their canvas. "
                "The server would refuse them, so they are left out; see --max-model-len."
            )
        if clipped := sum(each.clipped for each in fitting):
            self.notes.append(f"{clipped:,} outputs were cut to the canvas; see --gen-length.")

    def long(self, gpus: int) -> Load:
        return self._load(self._requests(gpus))

    def short(self, gpus: int) -> Load:
        requests = self._requests(min(gpus, SLICE))
        return self._load(max(requests // _SHORT_RUN, min(requests, _FEWEST_REQUESTS // 2)))

    def _requests(self, gpus: int) -> int:
        blocks = max(_BLOCKS_A_GPU * min(max(gpus, _FEWEST_GPUS), SLICE), _FEWEST_BLOCKS_A_GPU * gpus)
        fewest = max(_FEWEST_REQUESTS, FEWEST_REQUESTS_A_GPU * gpus)
        return self.settings.requests or max(math.ceil(blocks / self._blocks_a_request), fewest)

    def _load(self, requests: int) -> Load:
        if (period := self.settings.requests_a_swing) and not self.settings.requests:
            requests = math.ceil(requests / period) * period  # part of a swing would miss its peak or trough
        return Load(replace(self.settings, requests=requests), self._trace)


def _blocks(tokens: int) -> int:
    return -(-tokens // USUAL_BLOCK)


def _length(request: Request) -> int:
    return request.prompt_tokens + _blocks(request.gen_length) * USUAL_BLOCK
