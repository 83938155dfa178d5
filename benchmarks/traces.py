"""The CPU time to turn a trace into requests, in each format. It should grow as the rows do."""

import argparse
import gc
import json
import random
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

from sangam.bench.load import Load
from sangam.bench.settings import LoadSettings

STEP = 10  # the ratio between the two sizes
MOST_GROWTH = 2  # of the time for a row; a quadratic reader's would be STEP
START = datetime(2024, 1, 20)


def azure(ms, prompt, output):
    return f"{START + timedelta(milliseconds=ms):%Y-%m-%d %H:%M:%S.%f}0,{prompt},{output}"


def spreadsheet(ms, prompt, output):
    return f"{ms // 1000},{ms % 1000:03};" + f"{prompt:,};{output}".replace(",", ".")


def mooncake(ms, prompt, output):
    return json.dumps({"timestamp": ms, "input_length": prompt, "output_length": output, "hash_ids": [0, ms]})


def request_log(ms, prompt, output):
    record = {"version": 1, "time": START.timestamp() + ms / 1000, "route": "/v1/completions", "status": 200}
    record |= {"n": 1, "prompt_tokens": prompt, "completion_tokens": output, "finish_reasons": ["stop"]}
    return json.dumps(record)


def conversations(ms, prompt, output):
    turns = [{"from": "human", "value": "a" * (prompt % 80 + 1)}, {"from": "gpt", "value": "b" * 40}]
    return json.dumps({"id": ms, "conversations": turns})


HEADERS = {
    azure: "TIMESTAMP,ContextTokens,GeneratedTokens",
    spreadsheet: "arrival_s;prompt_tokens;output_tokens",
    mooncake: "",
    request_log: "",
    conversations: "",
}


def seconds_to_load(form, rows):
    draw = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace"
        with path.open("w") as file:
            print(HEADERS[form], file=file)
            for row in range(rows):
                print(form(213 * row, draw.randint(1, 8000), draw.randint(1, 900)), file=file)
        gc.collect()
        began = time.process_time()
        requests = Load(LoadSettings(trace=path)).requests()
        seconds = time.process_time() - began
    if len(requests) != rows:
        raise RuntimeError(f"{form.__name__}: read {len(requests)} of {rows} rows")
    return seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traces", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    linear = True
    for form in HEADERS:
        small, large = seconds_to_load(form, rows // STEP), seconds_to_load(form, rows)
        growth = large / small / STEP
        linear &= growth <= MOST_GROWTH
        print(
            f"  {form.__name__:14}{rows // STEP:,} rows {small:.2f} s, {rows:,} rows {large:.1f} s: "
            f"{growth:.2f} x the time for a row (target {MOST_GROWTH} at most)",
            flush=True,
        )
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
