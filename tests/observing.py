"""Reads a running server's metrics, request log and timeline."""

import json

from prometheus_client.parser import text_string_to_metric_families
from servers import wait_until


class Scrape:
    def __init__(self, server):
        self.families = list(text_string_to_metric_families(server.client.get("/metrics").text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        matching = [
            sample.value
            for sample in self.samples
            if sample.name == f"sangam_{name}" and labels.items() <= sample.labels.items()
        ]
        assert matching, (name, labels)
        return sum(matching)


def logged(files, request_id):
    def find():
        path = files / "requests.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [record for record in map(json.loads, lines) if record["id"] == request_id]

    [record] = wait_until(find, f"{request_id} to be logged")
    return record


def events(path, phase):
    def read():
        try:
            return json.loads(path.read_text())
        except json.JSONDecodeError:  # read in the middle of a write
            return None

    return [event for event in wait_until(read, "a whole timeline")["traceEvents"] if event["ph"] == phase]
