"""What went wrong with a request, judged by what the service said rather than by its status alone."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from microcrew.models.pacing import seconds
from microcrew.records.codec import clip, valid_unicode

MAX_WAIT = 300.0  # seconds; a model that asks for a longer wait counts as used up

Kind = Literal[
    "transient",  # the same request may work in a moment
    "limited",  # it will work after a wait
    "spent",  # a daily limit, or no credit
    "overflow",  # it will work only if it is smaller
    "slip",  # the service could not read what the model wrote
    "no_tools",  # the model has no native tool calls
    "setting",  # an optional part of the request was refused
    "missing",  # no such model
    "denied",  # a bad key
    "timeout",
    "fatal",
]

# The first that matches decides. Each is searched for in the status, followed by the error's code, type and words.
_SIGNS: dict[Kind, str] = {
    "slip": r"tool_use_failed|json_validate_failed|output_parse_failed|(error parsing|failed to parse) tool call",
    "overflow": r"^413|request.too.large|context.length.exceeded|reduce the length of the messages|while limit is"
    r"|maximum (number of tokens allowed|context length)|prompt is too long"
    r"|(exceeds?|longer than) (the )?(available )?context",
    "spent": r"^402|insufficient.(quota|credit|balance)|credit.balance|spend.limit"
    r"|^(429|.*(rate.?limit|quota)).*(per.?day|daily|\b[tr]pd\b)",
    "limited": r"^429|\brate.?limit|too.many.requests|resource_exhausted",
    "no_tools": r"(not |n't |that )supports? (tool|function)|requires --(jinja|enable-auto-tool)"
    r"|(tool|function)(s|.use|.call\w*)\W* (is |are )?(not |un)(supported|enabled)",
    "missing": r"^404|model_not_found|decommissioned|^(?!50[234]).*model\b.{0,120}(not found|does not exist)",
    "denied": r"^40[13]|api.key.(invalid|not valid)|(invalid|incorrect).api.key|authentication_error|unauthorized",
    "transient": r"^(5(?!01)|408|409|498)|overloaded|capacity_exceeded"
    r"|^422(?!.*(valid|required|permitted|support))|^200(?!.*invalid.(request|prompt))",
}
# Parts of a request that it can do without, and how services word their refusal of each.
_SCHEMA = r"response.format|json.schema|structured output|output_config|text\.format|invalid (schema|format)"
_UNSUPPORTED = r"(?=.*(unsupported|not support|deprecated)).*\b"
_OPTIONAL = dict.fromkeys(("response_format", "text", "output_config", "format"), _SCHEMA) | {
    "stream_options": "stream_options|include_usage",
    "include": "encrypted.content",
    "max_tokens": f"^{_UNSUPPORTED}max_completion_tokens",
    "temperature": f"^{_UNSUPPORTED}temperature",
    "stop": f"^{_UNSUPPORTED}stop\\b",
}


@dataclass(eq=False)
class Failure(Exception):
    """One failed request. Its kind decides what the client does next."""

    kind: Kind
    message: str  # follows the model's name in a sentence
    delay: float | None = None  # how long the service said to wait
    words: str = ""  # the service's own
    written: str = ""  # for a slip, what the model wrote
    setting: str = ""  # the key of the request that was refused

    def __str__(self) -> str:
        return self.message


def is_error(body: Any) -> bool:
    """Whether a body, or a piece of a stream, reports an error although its status was 200."""
    if not isinstance(body, dict) or body.get("error"):
        return True
    return not body.get("choices") and bool(body.get("detail") or isinstance(body.get("message"), str))


def classify(
    status: int, headers: Mapping[str, str], body: Any, sent: Mapping[str, Any], scrub: Callable[[str], str]
) -> Failure:
    """The failure that an error body stands for, be it wrapped or bare, in a list, a string or HTML."""
    error = _unwrapped(body)
    words = error.get("message") or error.get("detail") or {key: value for key, value in error.items() if value}
    words = _plain(scrub(words if isinstance(words, str) else json.dumps(words) if words else ""))
    if status == 200:
        stated = (str(part.get(key)) for part in (error, _bare(body)) for key in ("status_code", "code", "status"))
        status = next((int(code) for code in stated if re.fullmatch(r"[45]\d\d", code)), status)
    labels = " ".join(str(error.get(key) or "") for key in ("code", "type", "status", "param", "details"))
    said = f"{status} {labels[:2000]} {words[:2000]}".lower()
    kind: Kind = next((kind for kind, sign in _SIGNS.items() if re.search(sign, said)), "fatal")

    told = re.search(r"(?:try again|retry)(?: in| after|delay\W+) ?((?:[\d.]+ ?[a-z]*)+)", said)
    delay = seconds(f"{headers['retry-after-ms']}ms" if "retry-after-ms" in headers else headers.get("retry-after"))
    delay = seconds(told[1]) if delay is None and told else delay
    sizes = re.search(r"limit (\d+),.{0,30}requested ~?(\d+)", said)
    if kind == "spent" and re.search(r"per.?minute|\b[tr]pm\b", said) and not re.search(r"per.?day|\b[tr]pd\b", said):
        kind = "limited"  # it names the minute's limit, and only advertises a daily one
    if kind == "limited" and sizes and int(sizes[2]) > int(sizes[1]):  # no wait would make room for it
        kind = "overflow"
    if kind == "limited" and (delay or 0) > MAX_WAIT:
        kind = "spent"
    if kind == "spent" and "perday" in said:  # Gemini's delay is that of a minute's limit, whichever was reached
        delay, words = None, f"The daily limit resets at midnight, Pacific time. {words}"
    setting = next((key for key, sign in _OPTIONAL.items() if key in sent and re.search(sign, said)), "")
    if setting and kind in ("fatal", "transient", "missing"):
        kind = "setting"
    if 300 <= status < 400:
        kind, words = "fatal", scrub(f"It redirects to {headers.get('location')}, and redirects are not followed.")
    words, written = clip(words, 500), scrub(valid_unicode(str(error.get("failed_generation") or "")))
    return Failure(kind, f"answered {status}: {words}".removesuffix(": "), delay, words, written, setting)


def _bare(body: Any) -> dict[str, Any]:
    body = body[0] if isinstance(body, list) and body else body
    return body if isinstance(body, dict) else {"message": body}


def _unwrapped(body: Any) -> dict[str, Any]:
    outer = _bare(body)
    if isinstance(inner := outer.get("error"), str):
        return outer | {"message": f"{inner} {outer.get('message') or ''}"}
    return _unwrapped(inner) if isinstance(inner, dict | list) and inner else outer


def _plain(text: str) -> str:
    """The words of a message or of an error page, on one line and with no control characters."""
    text = text[:20_000]
    if text.lstrip().startswith("<"):
        text = re.sub(r"(?is)<(style|script)\b.*?(</\1>|\Z)|<[^<>]*>", " ", text)
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", valid_unicode(text)).strip()
