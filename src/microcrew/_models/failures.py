"""What went wrong with a request, judged by what the service said rather than by its status alone."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from microcrew._messages import ModelRequest
from microcrew._models.pacing import seconds
from microcrew._values import clip, valid_unicode

MAX_WAIT = 300.0  # seconds; a model that asks for a longer wait counts as used up

Kind = Literal[
    "transient",  # the same request may work in a moment
    "limited",  # it will work after a wait
    "quota_exhausted",  # a daily limit, or no credit
    "overflow",  # it will work only if it is smaller
    "too_many_pictures",
    "output_limit",  # it will work only with a lower cap on the reply
    "rejected",  # the service could not read what the model wrote
    "cut_off",  # likewise, since the cap cut it off
    "no_tools",  # the model has no native tool calls
    "attachment",  # a picture or a PDF was refused
    "no_vision",  # likewise, since the model takes none
    "policy",  # its content was refused
    "missing",  # no such model
    "denied",  # a bad key
    "timeout",
    "fatal",
]

# The first that matches decides. Each is searched for in the status, followed by the error's code, type and words.
_SIGNS: dict[Kind, str] = {
    "rejected": r"tool_use_failed|json_validate_failed|output_parse_failed|(error parsing|failed to parse) tool call",
    "too_many_pictures": r"^4(?!29).*(too many images|too much media|(at most|up to|maximum of|more than) \d+ image)",
    "overflow": r"^413|request.too.large|context.length.exceeded|reduce the length of the messages|while limit is"
    r"|maximum (number of tokens allowed|context length)|(prompt|input) is too long"
    r"|(exceeds?|longer than) (the )?(available )?(context|model maximum)",
    "quota_exhausted": r"^402|insufficient.(quota|credit|balance)|credit.balance|spend.limit|api usage limit"
    r"|^(429|.*(rate.?limit|quota)).*(per.?day|daily|\b[tr]pd\b)",
    "limited": r"^429|\brate.?limit|too.many.requests|resource_exhausted",
    "policy": r"^(?!5).*(_policy|policy.violation|(content|usage|safety|management).(polic|filter)|moderation|flagged)"
    r"|^403.*request (was )?blocked",
    "no_tools": r"(not |n't |that )supports? (tool|function)|requires --(jinja|enable-auto-tool)"
    r"|(tool|function)(s|.use|.call\w*)\W* (is |are )?(not |un)(supported|enabled)",
    "missing": r"^404|model_not_found|decommissioned|model identifier is invalid|not a valid model"
    r"|^(?!50[234]).*model\b.{0,120}(not found|does not exist)",
    "denied": r"^40[13]|api.key.(invalid|not valid)|(invalid|incorrect).api.key|authentication_error|unauthorized",
    "transient": r"^(5(?!01)|408|409|498)|overloaded|capacity_exceeded"
    r"|^422(?!.*(valid|required|permitted|support))|^200(?!.*(invalid.(request|prompt)|image|unsupported))",
}
_ABOUT_AN_ATTACHMENT = (
    r"^(?!50[234]|.*(model_not_found|does not exist|not found))"
    r".*(image|\bvision|multi.?modal|content\W* must be a string|content (part|block)|\bfile|pdf|document)"
)
_SIGNS_OF_BLINDNESS = (
    r"^(?!.*(format|mime|media.type|animated|too large|exceed|maximum))"
    r".*(support|multi.?modal|must be a string|expected .?text|vision|image input)"
)


@dataclass(eq=False)
class Failure(Exception):
    """One failed request. Its kind decides what is done next."""

    kind: Kind
    message: str  # follows the model's name in a sentence
    delay: float | None = None  # how long the service said to wait
    words: str = ""  # the service's own
    said: str = ""  # the status, the error's code and type, and its words, in lower case
    written: str = ""  # what the model wrote, if the service rejected that

    def __str__(self) -> str:
        return self.message

    @property
    def is_unexplained(self) -> bool:
        """Whether the request itself was refused, in words that are no known sign."""
        return self.kind == "fatal" and self.said.startswith(("400", "422"))

    @property
    def sizes(self) -> tuple[int, int] | None:
        """The limit and the size of the request, if the words name both."""
        found = re.findall(r"(?<![\w./`-])\d[\d,]+\d(?![\w`-])", self.words)
        numbers = [int(number.replace(",", "")) for number in found[:2]]
        return _limit_and_request(self.said) or ((min(numbers), max(numbers)) if len(numbers) == 2 else None)


def classify(
    status: int, headers: Mapping[str, str], body: Any, scrub: Callable[[str], str], request: ModelRequest
) -> Failure:
    """The failure that an error body stands for, be it wrapped or bare, in a list, a string or HTML."""
    error = _unwrapped(body)
    words = _plain(scrub(_words(error)))
    if status == 200:
        stated = (str(part.get(key)) for part in (error, _bare(body)) for key in ("status_code", "code", "status"))
        status = next((int(code) for code in stated if re.fullmatch(r"[45]\d\d", code)), status)
    labels = scrub(" ".join(str(error.get(key) or "") for key in ("code", "type", "status", "param", "details")))
    said = f"{status} {labels[:2000]} {words[:2000]}".lower()
    written = scrub(valid_unicode(str(error.get("failed_generation") or "")))
    delay = _delay(headers, said)
    theirs = f"{status} {labels[:2000]} {_without_our_names(words[:2000], request)}".lower()
    kind = _kind(theirs, delay, written, request.has_attachments)
    if kind == "quota_exhausted" and "perday" in said:  # Gemini's delay is always that of the minute's limit.
        delay, words = None, f"The daily limit resets at midnight, Pacific time. {words}"
    if 300 <= status < 400:
        kind, said = "fatal", ""
        words = scrub(f"It redirects to {headers.get('location')}, and redirects are not followed.")
    words = clip(words, 500)
    return Failure(kind, f"answered {status}: {words}".removesuffix(": "), delay, words, said, written)


def _without_our_names(words: str, request: ModelRequest) -> str:
    """A refusal may quote the name of a tool or a field, such as `get_credit_balance`, which is no sign."""
    schemas = json.dumps([request.schema, *(tool.parameters for tool in request.tools)])
    tools = {tool.name for tool in request.tools} | {message.name for message in request.messages}
    ours = tools | set(re.findall(r'"([\w-]+)"', schemas))

    def blanked(found: re.Match[str]) -> str:
        is_quoted = words[found.start() - 1 : found.start()] in ("'", '"', "`", ".", "/")
        return "" if found[0] in ours and (is_quoted or "_" in found[0]) else found[0]

    return re.sub(r"[\w-]+", blanked, words)


def _kind(said: str, delay: float | None, written: str, has_attachments: bool) -> Kind:
    kind: Kind = next((kind for kind, sign in _SIGNS.items() if re.search(sign, said)), "fatal")
    limit, requested = _limit_and_request(said) or (0, 0)
    if kind == "quota_exhausted" and re.search(r"^(?!.*(per.?day|\b[tr]pd\b)).*(per.?minute|\b[tr]pm\b)", said):
        kind = "limited"  # It names the minute's limit, and only advertises a daily one.
    if kind == "limited" and requested > limit:  # no wait would make room for it
        kind = "overflow"
    if kind == "limited" and (delay or 0) > MAX_WAIT:
        return "quota_exhausted"
    if kind == "overflow" and re.search(r"output tokens per|\botpm\b", said):
        return "output_limit"
    only_reasoned = "json_validate_failed" in said and not written
    if kind == "rejected" and (only_reasoned or written.lower().startswith("max completion tokens reached")):
        return "cut_off"
    if kind in ("fatal", "missing", "transient") and has_attachments and re.search(_ABOUT_AN_ATTACHMENT, said):
        return "no_vision" if re.search(_SIGNS_OF_BLINDNESS, said) else "attachment"
    return kind


def _limit_and_request(said: str) -> tuple[int, int] | None:
    found = re.search(r"limit (\d+),.{0,30}requested ~?(\d+)", said)
    return (int(found[1]), int(found[2])) if found else None


def _delay(headers: Mapping[str, str], said: str) -> float | None:
    told = re.search(r"(?:try again|retry)(?: in| after|delay\W+) ?((?:[\d.]+ ?[a-z]*)+)", said)
    delay = seconds(f"{headers['retry-after-ms']}ms" if "retry-after-ms" in headers else headers.get("retry-after"))
    return seconds(told[1]) if delay is None and told else delay


def _words(error: dict[str, Any]) -> str:
    words = error.get("message") or error.get("detail") or {key: value for key, value in error.items() if value}
    if not words:
        return ""
    return words if isinstance(words, str) else json.dumps(words)


def _bare(body: Any) -> dict[str, Any]:
    body = body[0] if isinstance(body, list) and body else body
    return body if isinstance(body, dict) else {"message": body}


def _unwrapped(body: Any) -> dict[str, Any]:
    """The innermost error. A gateway passes on that of the service behind it, as text, as JSON or as both."""
    outer = _bare(body)
    inner, metadata = outer.get("error"), outer.get("metadata")
    if isinstance(inner, str):
        return outer | {"message": f"{inner} {outer.get('message') or ''}"}
    if inner and isinstance(inner, dict | list):
        return _unwrapped(inner)
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    if not raw:
        return outer
    with suppress(TypeError, ValueError):
        raw = json.loads(raw)
    cause = _unwrapped(raw)
    return outer | cause | {"message": f"{outer.get('message') or ''}: {_words(cause)}".lstrip(": ")}


def _plain(text: str) -> str:
    """The words of a message or of an error page, on one line and with no control characters."""
    text = text[:20_000]
    if text.lstrip().startswith("<"):
        text = re.sub(r"(?is)<(style|script)\b.*?(</\1>|\Z)|<[^<>]*>", " ", text)
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", valid_unicode(text)).strip()
