"""Every GPU benchmark, printed beside its target and the card's limit. About 20 minutes on an H100."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import serving
from benchmarks.shapes import SHAPES

THROUGH_A_SERVER = ("exact", "lossy", "curve", "uneven", "other_pair", "small_card")
ON_THEIR_OWN = {
    "steps": [],
    "attention": [],
    "transfer": [],
    "load_memory": ["--device", "cuda"],
    "host_time": [],
    "router": [],
}
PARTS = (*THROUGH_A_SERVER, *ON_THEIR_OWN)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--models", nargs="+", choices=SHAPES, default=list(SHAPES), help="for the server's parts"
    )
    parser.add_argument("--output", type=Path, help="a JSON file of the reports, for benchmarks.plot")
    arguments = parser.parse_args()
    card, results = serving.nvidia_smi("name"), []
    print(f"{card}; baselines, targets and limits are for an H100 80GB HBM3", flush=True)
    for part in arguments.parts:
        if part in ON_THEIR_OWN:
            subprocess.run([sys.executable, "-m", f"benchmarks.{part}", *ON_THEIR_OWN[part]], check=True)
            continue
        for name in arguments.models:
            getattr(serving, part)(name, results)
            if arguments.output:
                arguments.output.write_text(
                    json.dumps({"version": 1, "card": card, "reports": results}, indent=1)
                )


main()
