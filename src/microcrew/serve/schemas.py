"""The bodies of requests and responses, from which /docs is made."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, Tag

from microcrew._attachments import JSON_KEY, Attachment
from microcrew._messages import Question
from microcrew._values import valid_unicode

SessionId = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]
RunId = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")]
Text = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda said: valid_unicode(said) if type(said) is str else said)
]

Said = Annotated[Text, Tag("text")] | Annotated[list[Text], Field(min_length=1), Tag("list")]

# A slash may be written `\/` in JSON.
ATTACHED = re.compile(r"(?i:data:(image\\?/(png|jpe?g|gif|webp)|application\\?/pdf)(;[^;,]{1,300}){0,9};base64,)")


class Query(BaseModel):
    session_id: SessionId | None = Field(None, description="Left out, a conversation starts under a new id.")
    query: Said = Field(description="Text, or a list of texts and data URLs of pictures and PDFs.")


class Input(BaseModel):
    message: Said
    session_id: SessionId | None = None


class Invocation(BaseModel):
    input: Input


class Usage(BaseModel):
    """A figure that is not known is null."""

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    requests: int = 0
    cached_tokens: int | None = 0
    reasoning_tokens: int | None = 0
    cost: float | None = Field(None, description="In dollars.")
    partial: bool = Field(False, description="Whether the figures leave out some request.")


class Failure(BaseModel):
    node: str = Field(description="The map.")
    index: int
    item: Any
    error: str


class Outcome(BaseModel):
    run_id: str
    session_id: str | None
    status: str = Field(description="running, done, paused, failed, cancelled or interrupted")
    usage: Usage | None = Field(description="What the run has spent since it was last started or continued.")
    saved: Usage | None = Field(description="What the calls that it replayed cost when they were made.")
    failures: list[Failure] = Field(description="The items of its maps that failed.")
    questions: list[Question]


class Reply(Outcome):
    response: str = Field(description="The crew's output, or its question if the status is `paused`.")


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
    answers: dict[str, JsonValue] = Field(
        description='By question id: text or data. An approval takes true, false or {"question": ID, "arguments": {}}.'
    )


class NewRun(Answers):
    inputs: Annotated[dict[str, JsonValue], Tag("object")] | str | None = Field(
        None, description="A data URL of a picture or a PDF, anywhere in them, is an attachment."
    )
    session_id: SessionId | None = None
    history: list[ChatMessage] = Field([], description="Earlier turns, in place of the session's.")
    run_id: RunId | None = Field(None, description="Names the run. One that the service holds is continued.")
    answers: dict[str, JsonValue] = {}


class RunState(Outcome):
    output: Any
    error: str | None


def decode_attachments(value: Any) -> Any:
    """A request's JSON, with an `Attachment` for each data URL of a picture or a PDF."""
    if isinstance(value, str) and ATTACHED.match(value):
        return Attachment.from_data_url(value)
    if isinstance(value, list):
        return [decode_attachments(item) for item in value]
    if isinstance(value, dict) and isinstance(value.get(JSON_KEY), str):
        return Attachment.from_data_url(value[JSON_KEY], str(value.get("name", "")))
    if isinstance(value, dict):
        return {key: decode_attachments(item) for key, item in value.items()}
    return value
