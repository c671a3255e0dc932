"""A stand-in for the batch APIs of Groq, OpenAI, Azure and Anthropic, which refuses what their SDKs say they refuse.

Each line is answered by `reply`, as a live request is. Results come in reverse order. A batch ends at its `polls`-th
retrieval, unless `held` is set; a held batch that is cancelled has finished its first `finished_early` lines.
"""

import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from tests.model_server import ModelServer, Raw, Request, _numbers, _send, error, render
from tests.models.services import refusal

EXPIRED = object()  # As a reply: the batch's window closed before this line was tried.
KINDS = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error", 529: "overloaded_error"}


@dataclass
class Job:
    id: str
    lines: list
    input_file: str = ""
    created: float = field(default_factory=time.time)
    state: str = "validating"
    polls: int = 0
    refusal: str = ""
    results: list = field(default_factory=list)  # Each line's id and its `Raw`, or None if it was not tried.
    files: dict = field(default_factory=dict)


class BatchServer(ModelServer):
    def __init__(self, provider="groq", reply=None):
        super().__init__(reply)
        self.provider, self.files, self.jobs = provider, {}, {}
        self.submitted = []  # For each batch, its lines' ids.
        self.polls, self.held, self.finished_early, self.refuses = 2, False, 0, ""
        self.max_lines, self.max_bytes = 50_000, {"groq": 100, "anthropic": 256}.get(provider, 200) * 10**6
        self.before = self.after = lambda step: None  # They may give a `Raw` in place of a step's response.
        self.base = {"groq": "/openai/v1", "azure": "/openai/v1", "anthropic": "/v1/messages"}.get(provider, "/v1")
        self.endpoint = "/v1/chat/completions" if provider == "groq" else "/v1/responses"

    def llm(self, model="test-model", **settings):
        url = self.url if self.provider == "openai" else self.root
        return super().llm(f"{self.provider}:{model}", **{"base_url": url, "batch": True, **settings})

    @property
    def sizes(self):
        return [len(lines) for lines in self.submitted]

    async def _handle(self, http):
        found = re.fullmatch(rf"{self.base}/(files|batches)(?:/([\w-]+))?(?:/(\w+))?", http.path)
        if not found:
            return await super()._handle(http)
        kind, name, action = found.groups()
        if http.headers.get("Authorization") != f"Bearer {self.key}":
            return await _send(http, error(401, "Invalid API Key", code="invalid_api_key"))
        if name and name not in (self.files if kind == "files" else self.jobs):
            return await _send(http, error(404, f"No such object: {name}"))
        verbs = {"POST": "create", "GET": "get" if name else "list", "DELETE": "delete"}
        step = f"{action or verbs[http.method]}_{kind}"
        raw = self.before(step)
        if not raw:
            body = await getattr(self, step)(name or http)
            raw = self.after(step) or (body if isinstance(body, Raw) else Raw(200, body))
        return await _send(http, raw)

    # Files.

    async def create_files(self, http):
        form = await http.post()
        with form["file"].file as file:
            name, content = form["file"].filename, file.read()
        if form["purpose"] != "batch" or not name.endswith(".jsonl"):
            return error(400, "A batch takes a .jsonl file with the purpose batch.")
        if len(content) > self.max_bytes:
            return error(413, "The file is too large.")
        return {"id": self._keep(name, content)}

    def _keep(self, name, content):
        self.files[file := f"file_{next(_numbers)}"] = (name, content)
        return file

    async def list_files(self, _):
        return {"data": [{"id": file, "filename": name} for file, (name, _) in self.files.items()], "has_more": False}

    async def content_files(self, file):
        return Raw(200, self.files[file][1], {"Content-Type": "application/octet-stream"})

    async def delete_files(self, file):
        del self.files[file]
        return {"id": file, "deleted": True}

    # Batches.

    async def create_batches(self, http):
        body, self._headers = await http.json(), http.headers
        job = Job(f"batch_{next(_numbers)}", body.get("requests"), body.get("input_file_id"), refusal=self.refuses)
        if self.provider != "anthropic":
            if (body["endpoint"], body["completion_window"]) != (self.endpoint, "24h"):
                return error(400, "Unsupported endpoint or completion_window.")
            job.lines = [json.loads(line) for line in self.files[job.input_file][1].splitlines()]
        job.refusal = job.refusal or next(self._faults(job.lines), "")
        if job.refusal and self.provider == "anthropic":
            return error(400, job.refusal, type="invalid_request_error")
        self.jobs[job.id] = job
        self.submitted.append([line["custom_id"] for line in job.lines])
        return self._shown(job)

    def _faults(self, lines):
        ids = [line["custom_id"] for line in lines]
        if not 0 < len(lines) <= self.max_lines:
            yield f"A batch holds 1 to {self.max_lines} requests."
        if len(set(ids)) < len(ids) or not all(re.fullmatch(r"[\w-]{1,64}", one) for one in ids):
            yield "Each custom_id must be unique, and match ^[a-zA-Z0-9_-]{1,64}$."
        bodies = [line.get("body") or line["params"] for line in lines]
        if any(body.get("stream") for body in bodies):
            yield "Streaming is not supported in a batch."
        if self.provider != "anthropic":
            if len({body["model"] for body in bodies}) > 1:
                yield "Each batch must contain requests for a single model."
            if any((line["method"], line["url"]) != ("POST", self.endpoint) for line in lines):
                yield "The URL of a request does not match the batch's endpoint."

    async def list_batches(self, _):
        for job in self.jobs.values():
            self._advance(job)
        return {"data": [self._shown(job) for job in reversed(self.jobs.values())], "has_more": False}

    async def get_batches(self, name):
        self._advance(self.jobs[name])
        return self._shown(self.jobs[name])

    async def cancel_batches(self, name):
        if self.jobs[name].results:
            return error(409, "The batch has ended.")
        self.jobs[name].state = "cancelling"
        return self._shown(self.jobs[name])

    async def delete_batches(self, name):
        if not self.jobs[name].results:
            return error(400, "A batch can be deleted only once it has ended.")
        return {"id": self.jobs.pop(name).id}

    async def results_batches(self, name):
        job = self.jobs[name]
        if not job.results:
            return error(404, "The batch has not ended.")
        lines = [{"custom_id": line, "result": self._anthropic_result(job, raw)} for line, raw in job.results]
        return Raw(200, _json_lines(lines), {"Content-Type": "application/binary"})

    def _advance(self, job):
        job.polls += 1
        if job.results or job.refusal:
            job.state = "failed" if job.refusal else job.state
        elif job.state == "cancelling":
            self._end(job, self.finished_early, "cancelled")
        elif self.held or job.polls < self.polls:
            job.state = "in_progress"
        else:
            self._end(job, len(job.lines), "completed")

    def _end(self, job, tried, state):
        replies = [self._answer(line) for line in job.lines[:tried]] + [None] * (len(job.lines) - tried)
        job.results = [(line["custom_id"], raw) for line, raw in zip(job.lines, replies, strict=True)][::-1]
        job.state = "expired" if state == "completed" and None in replies else state
        job.lines = [None] * len(job.lines)
        for key, is_good in (("output_file_id", True), ("error_file_id", False)) * (self.provider != "anthropic"):
            lines = [_line(job, line, raw) for line, raw in job.results if bool(raw and raw.status == 200) == is_good]
            job.files[key] = self._keep("results.jsonl", _json_lines(lines)) if lines else None

    def _answer(self, line):
        request = Request(line.get("body") or line["params"])
        request.path, request.headers = line.get("url", "/v1/messages"), self._headers
        reply = refusal(self.provider, request) or (self.reply(request) if callable(self.reply) else self.reply)
        return None if reply is EXPIRED else reply if isinstance(reply, Raw) else render(reply, request)

    def _anthropic_result(self, job, raw):
        if raw is None:
            return {"type": "canceled" if job.state == "cancelled" else "expired"}
        if raw.status == 200:
            return {"type": "succeeded", "message": raw.body}
        cause = {"type": KINDS.get(raw.status, "api_error"), "message": raw.body["error"]["message"]}
        return {"type": "errored", "error": {"type": "error", "error": cause}}

    def _shown(self, job):
        if self.provider == "anthropic":
            kinds = [self._anthropic_result(job, raw)["type"] for _, raw in job.results]
            counts = {kind: kinds.count(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
            state = "ended" if job.results else "canceling" if job.state == "cancelling" else "in_progress"
            return {
                "id": job.id,
                "created_at": datetime.fromtimestamp(job.created, UTC).isoformat(),
                "processing_status": state,
                "request_counts": counts | {"processing": len(job.lines) - len(kinds)},
            }
        done = sum(bool(raw and raw.status == 200) for _, raw in job.results)
        return {
            "id": job.id,
            "input_file_id": job.input_file,
            "status": job.state,
            "request_counts": {"completed": done, "failed": len(job.results) - done, "total": len(job.lines)},
            "errors": {"data": [{"message": job.refusal}]} if job.state == "failed" else None,
            **job.files,
        }


def _line(job, line, raw):
    if raw is None:
        return {"custom_id": line, "response": None, "error": {"code": f"batch_{job.state}", "message": "Not run."}}
    return {"custom_id": line, "response": {"status_code": raw.status, "body": raw.body}, "error": None}


def _json_lines(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
