"""The bodies of requests and responses, from which /docs is made."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, StrictBool, Tag

from microcrew.records.attachment import JSON_KEY, Attachment
from microcrew.records.calls import Question
from microcrew.records.codec import valid_unicode

SessionId = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]
RunId = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")]
Text = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda said: valid_unicode(said) if type(said) is str else said)
]

_ATTACHED = re.compile(r"data:(image/(png|jpe?g|gif|webp)|application/pdf)(;[^;,]+)*;base64,", re.IGNORECASE)


class Query(BaseModel):
    session_id: SessionId | None = Field(None, description="Left out, a conversation starts under a new id.")
    query: Text


class Input(BaseModel):
    message: Text
    session_id: SessionId | None = None


class Invocation(BaseModel):
    input: Input


class Usage(BaseModel):
    """What this start of the run spent. A figure that is not known is null."""

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    requests: int = 0
    cached_tokens: int | None = 0
    reasoning_tokens: int | None = 0
    cost: float | None = Field(None, description="In dollars.")
    partial: bool = Field(False, description="Whether the figures leave out some request.")


class Reply(BaseModel):
    response: str = Field(description="The crew's output, or its question if the status is `paused`.")
    session_id: str | None
    run_id: str
    status: str
    usage: Usage | None


class Part(BaseModel):
    type: str
    text: str = ""
    image_url: dict[str, Any] | str | None = None
    file: dict[str, Any] | None = None


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None

    @property
    def parts(self) -> list[Part]:
        return self.content if isinstance(self.content, list) else [Part(type="text", text=self.content or "")]

    @property
    def text(self) -> str:
        return valid_unicode("\n".join(part.text for part in self.parts if part.text))


class Completion(BaseModel):
    """Other fields are ignored: the crew has its own models, settings and tools."""

    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None
    user: Any = Field(None, description="Tells equal requests apart, and nothing else: it identifies nobody.")


class Answers(BaseModel, extra="forbid"):
    answers: dict[str, StrictBool | str] = Field(description="By question id: text, or true or false for an approval.")


class NewRun(Answers):
    inputs: Annotated[dict[str, JsonValue], Tag("object")] | str | None = Field(
        None, description="A data URL of a picture or a PDF, anywhere in them, is an attachment."
    )
    session_id: SessionId | None = None
    history: list[ChatMessage] = Field([], description="Earlier turns, in place of the session's.")
    run_id: RunId | None = Field(None, description="Names the run. One that the service holds is continued.")
    answers: dict[str, StrictBool | str] = {}


class RunState(BaseModel):
    run_id: str
    session_id: str | None
    status: str = Field(description="running, done, paused, failed, cancelled or interrupted")
    output: Any
    error: str | None
    questions: list[Question]
    usage: Usage | None


def decode_attachments(value: Any) -> Any:
    """A request's JSON, with an `Attachment` for each data URL of a picture or a PDF."""
    if isinstance(value, str) and _ATTACHED.match(value):
        return Attachment.from_data_url(value)
    if isinstance(value, list):
        return [decode_attachments(item) for item in value]
    if isinstance(value, dict) and isinstance(value.get(JSON_KEY), str):
        return Attachment.from_data_url(value[JSON_KEY], str(value.get("name", "")))
    if isinstance(value, dict):
        return {key: decode_attachments(item) for key, item in value.items()}
    return value
