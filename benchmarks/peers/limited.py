"""The model behind the token bucket of pacing.py, which reports itself as Groq does."""

import json
import sys
from pathlib import Path

from server import Model, completion, response

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pacing import Bucket


class Limited(Model):
    def __init__(self, workload):
        super().__init__(workload)
        self.bucket = Bucket()

    def reply(self, body):
        self.said = said = self.bucket(json.loads(body))
        if getattr(said, "status", 200) == 429:
            return 0, response(429, said.body, said.headers)
        return super().reply(body)

    def answer(self, name, delay, body):
        return self.said.delay, response(200, completion(f"done-{name}", usage=self.said.usage), self.said.headers)

    def notes(self):
        if (bucket := self.bucket).at is None:
            return {}
        return {
            "refusals": bucket.refusals,
            "answered": len(self.answered),
            "asked": len(self.needs),
            "took": bucket.at - bucket.began + bucket.latency,
            "least": (bucket.used - bucket.start) / bucket.rate + bucket.latency,
        }
