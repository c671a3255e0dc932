"""The next step for a user, when a model has failed for good."""

from __future__ import annotations

import math
import time

from microcrew.models.failures import Failure
from microcrew.models.route import Route
from microcrew.models.trimming import largest_part
from microcrew.records.messages import ModelRequest


def advice(failure: Failure, route: Route, request: ModelRequest, has_spare: bool) -> str:
    provider = route.provider
    later = "" if has_spare else "Resume the run later, or list a fallback: llm=[first, second]."
    match failure.kind:
        case "spent" if failure.delay:
            moment = time.strftime("%H:%M %Z", time.localtime(time.time() + min(failure.delay, 1e8)))
            return f"The limit resets in {math.ceil(failure.delay / 60):,} min, at {moment}. {later}"
        case "spent":
            return f"The account's quota or credit is used up. {later}"
        case "overflow":
            return f"{largest_part(request, route.llm.max_tokens)} Shrink that, or use a model with a higher limit."
        case "output_limit":
            return "No cap on the reply was low enough. Lower max_tokens, or use a model with a higher limit."
        case "missing" if provider.when_missing:
            return provider.when_missing.format(model=route.model)
        case "missing" if provider.default_model:
            default = f"{provider.name}:{provider.default_model}"
            return f'Choose another model with llm= or MICROCREW_LLM. The current default is "{default}".'
        case "missing":
            return "Choose another model with llm= or MICROCREW_LLM. Check the address too."
        case "denied":
            return f"Check {route.credentials.variable or 'LLM(..., api_key=...)'}, and what it may use."
        case "no_tools":
            return 'Leave tool_protocol at "auto", or set it to "text", to describe the tools in the prompt.'
        case "blind":
            return "This model can't see pictures. Give the agent that gets them a vision model, with llm=."
        case "attachment":
            return "Check that the attached file opens, and is within this service's limits on size and number."
        case "policy":
            return "The service refuses this content. Change the task or its input, or use another model."
        case "timeout":
            return f"Allow more with LLM(..., timeout=...). {later}"
        case "transient" | "limited":
            return f"{provider.when_down if failure.kind == 'transient' else ''} {later}".strip()
    return "Check the model's name, address and settings."
