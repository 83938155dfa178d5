"""The oracle's checkpoints and cases, as a user of the public interface sees them."""

import json
from pathlib import Path
from typing import Any

ORACLE = Path(__file__).parent / "data" / "oracle"
FOLDERS = {"tiny-llada": ORACLE / "tiny-llada", "tiny-dream": ORACLE / "tiny-dream"}

STORY = [{"role": "user", "content": "Tell a story about Mia the cat."}]
# Thousands of full passes over a long canvas: it runs until it is cancelled.
ENDLESS = {"gen_length": 960, "block_length": 960, "steps": 16384, "schedule": "time", "cache": "none"}

_POLICY_FIELDS = {
    "dkv_decode": {"cache": "dkv"},
    "dkv_pd": {"cache": "dkv", "reuse_prompt": True},
    "dkv_prefill": {"cache": "none", "reuse_prompt": True},
}

Case = dict[str, Any]


def sample_cases(model: str) -> list[Case]:
    """The cheapest case of each cache, rule and ranking."""
    cases = [json.loads(line) for line in (ORACLE / "cases.jsonl").read_text(encoding="utf-8").splitlines()]
    cheapest = {
        (case["policy"], case["sampler"]["rule"], case["sampler"]["confidence"]): case
        for case in sorted(cases, key=lambda case: -sum(case["rows_per_pass"]))
        if case["model"] == model
    }
    return list(cheapest.values())


def request_fields(case: Case) -> dict[str, Any]:
    sampler = case["sampler"]
    fields = {
        **_POLICY_FIELDS.get(case["policy"], {"cache": case["policy"]}),
        "refresh_interval": case["refresh_interval"] or 8,
        "gen_length": case["canvas"],
        "block_length": case["block"],
        "confidence": {"prob": "probability", "neg_entropy": "entropy"}[sampler["confidence"]],
    }
    if "steps" in sampler:
        schedule = {"quota": "even", "schedule": "time"}[sampler["rule"]]
        return fields | {"steps": sampler["steps"] * case["canvas"] // case["block"], "schedule": schedule}
    return fields | {sampler["rule"]: sampler[sampler["rule"]]}
