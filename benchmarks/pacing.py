"""Pacing: a 1 → 60 → 1 crew against a nearly empty token bucket that reports itself as Groq does.

    python benchmarks/pacing.py

The least possible time is that in which the bucket gains the tokens that the run really used, plus the last reply.
The bucket is scaled so that a run takes seconds. It exits with 1 if a case that has a target misses it.
"""

import json
import math
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from microcrew import LLM, Agent, Crew
from tests.model_server import ModelServer, Say, error

WORKERS, MAX_REFUSALS, MAX_RATIO = 60, 3, 1.15


@dataclass
class Bucket:
    """Admits a request if its prompt and output cap fit, and charges what it really uses."""

    limit: float = 60_000
    rate: float = 1_000  # tokens a second
    level: float = 300
    latency: float = 0.1
    outputs: tuple[int, int] = (50, 50)
    max_tokens: int | None = None
    reports: bool = True  # without headers there is no target: the limit can only be felt for

    def __post_init__(self):
        self.start, self.at, self.used, self.refusals, self.random = self.level, None, 0, 0, random.Random(1)

    def __call__(self, body):
        now = time.monotonic()
        if self.at is None:
            self.began = self.at = now
        self.level, self.at = min(self.limit, self.level + (now - self.at) * self.rate), now
        prompt, output = 70 + len(json.dumps(body["messages"])) // 4, self.random.randint(*self.outputs)
        if (needed := prompt + body.get("max_tokens", output)) > self.level:
            self.refusals += 1
            wait = (needed - self.level) / self.rate
            words = f"Rate limit reached on tokens per minute (TPM). Please try again in {wait:.3f}s."
            return error(429, words, self.headers() | {"retry-after": str(math.ceil(wait))}, code="rate_limit_exceeded")
        self.level, self.used = self.level - prompt - output, self.used + prompt + output
        return Say("tok " * output, usage=(prompt, output), headers=self.headers(), delay=self.latency)

    def headers(self):
        minutes, seconds = divmod((self.limit - self.level) / self.rate, 60)
        reset = f"{minutes:.0f}m{seconds:.2f}s".removeprefix("0m")
        tokens = {"limit": str(int(self.limit)), "remaining": str(int(self.level)), "reset": reset}
        requests = {"limit": "1000", "remaining": "900", "reset": "2h24m0s"}
        units = {"tokens": tokens, "requests": requests} if self.reports else {}
        return {f"x-ratelimit-{part}-{unit}": value for unit, parts in units.items() for part, value in parts.items()}


CASES = {
    "equal replies": Bucket(),
    "replies of 10 to 150 tokens": Bucket(outputs=(10, 150)),
    "max_tokens=400": Bucket(max_tokens=400, level=600),
    "replies take 0.5 s": Bucket(latency=0.5),
    "a small bucket (8,000)": Bucket(limit=8_000),
    "no headers": Bucket(reports=False),
}


def measure(bucket):
    with ModelServer(bucket) as server:
        llm = LLM("groq:test-model", base_url=server.root, api_key=server.key, max_tokens=bucket.max_tokens)
        with Crew(llm=llm, verbose=False) as crew:
            workers = [Agent(f"Worker {n}", "You research.", f"Look into part {n}.") for n in range(WORKERS)]
            Agent("Planner", "You plan.", "Split the work.") >> workers >> Agent("Editor", "You edit.", "Join it up.")
        crew.run()  # raises if any agent fails
        return time.monotonic() - bucket.began, (bucket.used - bucket.start) / bucket.rate + bucket.latency


def main():
    missed = False
    print(f"{'case':<30}{'refusals':>9}{'seconds':>9}{'least':>7}{'ratio':>7}")
    for name, bucket in CASES.items():
        took, least = measure(bucket)
        print(f"{name:<30}{bucket.refusals:>9}{took:>9.2f}{least:>7.2f}{took / least:>7.3f}", flush=True)
        missed |= bucket.reports and (bucket.refusals > MAX_REFUSALS or took / least > MAX_RATIO)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
