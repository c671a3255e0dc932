"""The services' batch APIs, and the batches that a run has with them.

A batch is in the store before the service has it, and stays there until its results are. So a process may end at
any moment, and the next one goes on with the same batch.
"""

from __future__ import annotations

import asyncio
import io
import json
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from microcrew._messages import ModelRequest
from microcrew._models import transport
from microcrew._models.failures import Failure, classify
from microcrew._models.llm import Endpoint
from microcrew.errors import ConfigError, MicrocrewError, ModelError, ModelUnavailable, describe, require
from microcrew.events import BatchWaiting, Emit, Notice

if TYPE_CHECKING:
    from microcrew._core.journal import JournalStore

MAX_LINES = 50_000
MAX_BYTES = {"groq": 100 * 10**6, "openai": 200 * 10**6, "azure": 200 * 10**6, "anthropic": 250 * 10**6}
FIRST_POLL, LONGEST_POLL = 1.0, 60.0  # Seconds.
LISTING_DELAY = 30.0  # A service may take so many seconds to list a batch that it has just been sent.
CLOCK_ERROR = 3600.0  # Our clock and the service's may differ by so many seconds.
NOTE = "batches"  # Its key in the journal. That of a line's result is the line's id, which also begins with "batch".

Result = tuple[int, Any]  # The status and the body that a live request would have got.


@dataclass(eq=False)
class Batch:
    """What the store keeps of a batch."""

    model: str
    url: str
    lines: list[str] = field(default_factory=list)  # Their ids.
    filename: str = field(default_factory=lambda: f"microcrew-{os.urandom(8).hex()}.jsonl")
    wave: int = 0
    sent: float = 0.0  # Zero for as long as the service can't have it.
    id: str = ""
    files: list[str] = field(default_factory=list)  # The one that we uploaded, then those with the results.
    is_stored: bool = False  # Whether its results are.


class Progress(NamedTuple):
    state: str
    done: int = 0
    failed: int = 0
    has_ended: bool = False
    refusal: str = ""


class Batches:
    """A run's batches. Their results wait in the store until the calls that asked for them are recorded."""

    def __init__(self, store: JournalStore, emit: Emit) -> None:
        self.store, self.emit = store, emit
        self.open = [Batch(**fields) for fields in json.loads(store.outcomes.get(NOTE, "[]"))]

    async def follow(self, batch: Batch, service: Service, draft: IO[bytes] | None = None) -> Exception:
        """Send a batch if it has a `draft`, and store its results. Returns the error for any line that has none."""
        async with service.connected():
            error = await self._send(batch, service, draft) if draft else None
            if not (error or batch.is_stored):
                error = await self._wait(batch, service)
            await service.clean_up(batch)
        self.open.remove(batch)
        await self._save()
        return error or Failure("transient", "left a request of its batch unanswered")

    async def cancel(self, batch: Batch, service: Service) -> None:
        """Stop a batch, and store what it has finished."""
        service.is_cancelling = True
        await self.follow(batch, service)

    async def _send(self, batch: Batch, service: Service, draft: IO[bytes]) -> Exception | None:
        self.open.append(batch)
        await self._save()
        try:
            with draft:
                draft.seek(0)
                async with service.asked():
                    requests = await service.upload(batch, draft)
            batch.sent = time.time()
            await self._save()
            async with service.asked():
                batch.id = await service.create(requests)
        except Failure as failure:
            if failure.kind not in ("transient", "limited"):
                return _refused(batch, failure.words or str(failure))
            await asyncio.sleep(min(failure.delay or FIRST_POLL, LONGEST_POLL))
            # After a lost connection the service may have the batch all the same, so it is looked for.
            return None if batch.sent and failure.kind == "transient" else failure
        await self._save()
        return None

    async def _wait(self, batch: Batch, service: Service) -> Exception | None:
        pause, progress = FIRST_POLL, Progress("")
        while batch.sent:
            try:
                async with service.asked():
                    progress = await self._poll(batch, service)
            except Failure as failure:
                if failure.kind == "missing" and service.is_cancelling:
                    self.emit(Notice, f"{batch.model} has no batch {batch.id}, so it is forgotten.")
                    return None
                if failure.kind not in ("transient", "limited") or service.is_cancelling:
                    raise _out_of_reach(batch, failure) from None
                progress = progress._replace(state="unreachable")
            counts, age = (len(batch.lines), progress.done, progress.failed), time.time() - batch.sent
            self.emit(BatchWaiting, batch.model, batch.wave, *counts, age, progress.state)
            if progress.has_ended:
                break
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, LONGEST_POLL)
        if progress.state == "failed":
            return _refused(batch, service.endpoint.credentials.scrub(progress.refusal))
        if progress.state == "cancelled":
            return ModelUnavailable(f"The batch {batch.id} was cancelled. Resume the run to send what is left.")
        return None

    async def _poll(self, batch: Batch, service: Service) -> Progress:
        if not batch.id:
            found = await service.find(batch)
            if found is None or not (found or time.time() > batch.sent + LISTING_DELAY):
                return Progress("unconfirmed")
            if not found:
                doubt = f"{len(batch.lines):,} requests may have gone to {batch.model} at {time.ctime(batch.sent)}"
                self.emit(Notice, f"{doubt}, but it lists no such batch. They count as not sent.")
                return Progress("not_found", has_ended=True)
            batch.id = found
            await self._save()
        progress = await service.progress(batch)
        if progress.has_ended:
            ours = set(batch.lines)
            for line, result in await service.results(batch):
                if line in ours:
                    self.store.outcomes[line] = json.dumps(result)
                    self.store.record(line, self.store.outcomes[line])
            batch.is_stored = True
            await self._save()
        elif service.is_cancelling and not progress.state.startswith(("cancel", "finalizing")):
            await service.batches.cancel(batch.id)
        return progress

    async def _save(self) -> None:
        self.store.record(NOTE, json.dumps([vars(batch) for batch in self.open]) if self.open else None)
        await self.store.flush()


def _refused(batch: Batch, words: str) -> ModelError:
    cause = f"{batch.model} refused a batch of {len(batch.lines):,} requests: {words.rstrip('.')}"
    return ModelUnavailable(f"{cause}. What is done is kept: resume the run, with or without batch=True.")


def _out_of_reach(batch: Batch, failure: Failure) -> MicrocrewError:
    """It is no `ModelError`, since a fallback would pay for the same requests again."""
    cause = f"Asked about the batch {batch.id or batch.filename}, {batch.model} {str(failure).rstrip('.')}"
    return MicrocrewError(f"{cause}. Resume the run with the key that sent it, or give it up with `microcrew cancel`.")


# The two kinds of batch API.


def service_for(endpoint: Endpoint) -> Service:
    return (AnthropicService if endpoint.provider.name == "anthropic" else Service)(endpoint)


class Service:
    """The API of Groq, OpenAI and Azure, where requests and results are files of JSON Lines."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self.is_cancelling = endpoint, False
        self.path = "/v1" + endpoint.provider.path.rpartition("/v1")[2]
        module, _, self._client_class = (endpoint.provider.sdk or "openai.AsyncOpenAI").partition(".")
        self._sdk = require(module, module)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with transport.sdk_client(self._sdk, self._client_class, self.endpoint.address) as self._client:
            yield

    @asynccontextmanager
    async def asked(self) -> AsyncIterator[None]:
        """Within it `client` has the present key, and the SDK's errors become a `Failure`."""
        credentials = self.endpoint.credentials
        headers = transport.no_key(self._sdk, self.endpoint.provider) | await credentials.headers()
        del headers["Content-Type"]
        self.client = self._client.with_options(default_headers=headers)
        try:
            yield
        except self._sdk.APIStatusError as error:
            status, said = error.status_code, error.response.headers
            raise classify(status, said, error.body, credentials.scrub, ModelRequest((), ())) from None
        except self._sdk.APIError as error:
            raise Failure("transient", f"gave no usable reply ({credentials.scrub(describe(error))})") from None

    @property
    def batches(self) -> Any:
        return self.client.batches

    def line(self, line_id: str, body: bytes) -> bytes:
        form = b'{"custom_id":"%s","method":"POST","url":"%s","body":%s}\n'
        return form % (line_id.encode(), self.path.encode(), body)

    async def upload(self, batch: Batch, draft: IO[bytes]) -> Any:
        """Returns what `create` takes. Nothing is paid for yet."""
        batch.files = [(await self.client.files.create(file=(batch.filename, draft), purpose="batch")).id]
        return batch.files[0]

    async def create(self, requests: Any) -> str:
        return str((await self.batches.create(input_file_id=requests, endpoint=self.path, completion_window="24h")).id)

    async def find(self, batch: Batch) -> str | None:
        """The id of a batch that may have been sent: "" if there is none, or None if it is too early to tell."""
        return next((one.id for one in await _all(self.batches.list()) if one.input_file_id == batch.files[0]), "")

    async def progress(self, batch: Batch) -> Progress:
        told = await self.batches.retrieve(batch.id)
        batch.files[1:] = filter(None, (told.output_file_id, told.error_file_id))
        done, failed = (told.request_counts.completed, told.request_counts.failed) if told.request_counts else (0, 0)
        errors = dict.fromkeys(str(error.message) for error in (told.errors and told.errors.data) or ())
        has_ended = told.status in ("completed", "failed", "expired", "cancelled")
        return Progress(told.status, done, failed, has_ended, " ".join(list(errors)[:3]))

    async def results(self, batch: Batch) -> Iterator[tuple[str, Result]]:
        """By their ids, those of the lines that were tried."""
        contents = []
        for file in batch.files[1:]:
            contents.append(await (await self.client.files.with_raw_response.content(file)).http_response.aread())
        return ((line["custom_id"], result) for line in _parsed(*contents) if (result := _result_in(line)))

    async def clean_up(self, batch: Batch) -> None:
        """A file that can't be deleted is no reason to stop a run."""
        with suppress(Failure):
            async with self.asked():
                if not batch.files:  # The process may have ended just as its upload did.
                    uploaded = await _all(self.client.files.list())
                    batch.files = [file.id for file in uploaded if file.filename == batch.filename]
                for file in batch.files:
                    with suppress(self._sdk.NotFoundError):
                        await self.client.files.delete(file)


class AnthropicService(Service):
    """Its requests go in the call that makes the batch, and nothing in its list of batches says whose one is."""

    @property
    def batches(self) -> Any:
        return self.client.messages.batches

    def line(self, line_id: str, body: bytes) -> bytes:
        return b'{"custom_id":"%s","params":%s}\n' % (line_id.encode(), body)

    async def upload(self, batch: Batch, draft: IO[bytes]) -> Any:
        return [json.loads(line) for line in draft]

    async def create(self, requests: Any) -> str:
        return str((await self.batches.create(requests=requests)).id)

    async def find(self, batch: Batch) -> str | None:
        """One of the right size and age is ours if its results, once it has ended, have our ids."""
        found: str | None = ""
        for one in await _all(self.batches.list()):
            size = sum(one.request_counts.to_dict().values())
            if size != len(batch.lines) or abs(one.created_at.timestamp() - batch.sent) > CLOCK_ERROR:
                continue
            if one.processing_status != "ended":
                found = None
            elif next(await self._lines(one.id))["custom_id"] in batch.lines:
                return str(one.id)
        if found is None and self.is_cancelling:
            raise ConfigError(f"{batch.model} can't tell which of its batches is this run's. Cancel it in its console.")
        return found

    async def progress(self, batch: Batch) -> Progress:
        told = await self.batches.retrieve(batch.id)
        counts, has_ended = told.request_counts, told.processing_status == "ended"
        state = "cancelled" if has_ended and counts.canceled else told.processing_status
        return Progress(state, counts.succeeded, counts.errored + counts.expired, has_ended)

    async def results(self, batch: Batch) -> Iterator[tuple[str, Result]]:
        lines = await self._lines(batch.id)
        return ((line["custom_id"], result) for line in lines if (result := _anthropic_result(line["result"])))

    async def _lines(self, batch_id: str) -> Iterator[Any]:
        # The SDK's `results` would send the key to whatever address the batch names, and so past a gateway.
        return _parsed(await self.client.get(f"/v1/messages/batches/{batch_id}/results", cast_to=bytes))

    async def clean_up(self, batch: Batch) -> None:
        with suppress(Failure):
            async with self.asked():
                if batch.id:
                    await self.batches.delete(batch.id)


async def _all(listing: Any) -> list[Any]:
    """Groq's lists have no pages."""
    return [one async for one in listing] if hasattr(listing, "__aiter__") else (await listing).data or []


def _parsed(*contents: bytes) -> Iterator[Any]:
    lines = (line for content in contents for line in io.BytesIO(content) if line.strip())
    return (transport.from_json(line.decode(errors="replace")) for line in lines)


def _result_in(line: dict[str, Any]) -> Result | None:
    response, error = line.get("response") or {}, line.get("error") or {}
    if error.get("code") in ("batch_expired", "batch_cancelled"):
        return None
    return response.get("status_code") or 200, response.get("body") or {"error": error}


def _anthropic_result(result: dict[str, Any]) -> Result | None:
    if result["type"] == "errored":
        return _STATUSES.get(result["error"]["error"]["type"], 500), result["error"]
    return (200, result["message"]) if result["type"] == "succeeded" else None


_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}
