"""What each real service refuses, by its documents, its SDK or its users' reports. The stand-ins refuse the same."""

import hashlib
import json
import re
from dataclasses import replace

from tests.model_server import error, render

CHAT_KEYS = {"model", "messages", "tools", "temperature", "max_tokens", "max_completion_tokens", "stop", "stream"}
CHAT_KEYS |= {"stream_options", "response_format", "reasoning_effort", "seed", "top_p"}
RESPONSES_KEYS = {"model", "input", "tools", "text", "reasoning", "temperature", "max_output_tokens", "store"}
RESPONSES_KEYS |= {"include", "stream", "top_p"}
MESSAGES_KEYS = {"model", "messages", "system", "tools", "max_tokens", "stop_sequences", "stream", "output_config"}
MESSAGES_KEYS |= {"thinking", "cache_control", "metadata"}


def refusal(provider, request):
    """The error with which a provider answers a request, if it does not take it."""
    words = next(RULES.get(provider, lambda _: iter(()))(request), None)
    return words and error(400, words, type="invalid_request_error")


def objects_in(value):
    """Every JSON object in a value, at any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from objects_in(inner)


def parts(request, *types):
    return [part for part in objects_in(request.get("messages") or request["input"]) if part.get("type") in types]


def _unknown(request, known):
    for key in request.keys() - known:
        yield f"Unknown parameter: '{key}'."


def _strict(holder):
    for schema in objects_in(holder["schema"]) if holder.get("strict") else ():
        if schema.get("type") == "object" and schema.get("additionalProperties") is not False:
            yield "invalid JSON schema for response_format: `additionalProperties:false` must be set on every object"
        if schema.get("type") == "object" and set(schema.get("required", ())) != set(schema.get("properties", ())):
            yield "invalid JSON schema for response_format: `required` must list every key in properties"


def _tools(request):
    for tool in request.get("tools", ()):
        schema = tool.get("input_schema") or tool.get("function", tool)["parameters"]
        if schema.keys() & {"oneOf", "allOf", "anyOf"}:
            yield "tools.0.custom.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level"
        if any(part.get("type") == "array" and "items" not in part for part in objects_in(schema)):
            yield "Invalid schema for function 'view': In context=('properties', 'lines'), array schema missing items."


def _chat(request, known=CHAT_KEYS):
    yield from _unknown(request, known)
    yield from _tools(request)
    yield from _strict(request.get("response_format", {}).get("json_schema", {}))
    if "stream_options" in request and not request.get("stream"):
        yield "The 'stream_options' parameter is only allowed when 'stream' is enabled."
    unanswered = set()
    for message in request["messages"]:
        if message["role"] != "user" and any(part.get("image_url") for part in objects_in(message)):
            yield "Image URLs are only allowed for messages with role 'user'."
        if (message["role"] == "tool") != bool(unanswered):
            yield "A message with 'tool_calls' must be followed by tool messages responding to each 'tool_call_id'."
        unanswered -= {message.get("tool_call_id")}
        unanswered |= {call["id"] for call in message.get("tool_calls", ())}


def _cerebras(request):
    yield from _chat(request)
    if any("reasoning_content" in message for message in request["messages"]):
        yield "property 'reasoning_content' is unsupported"
    if "response_format" in request and "tools" in request:
        yield "json mode cannot be combined with tool/function calling"
    if parts(request, "file"):
        yield "'messages.1.content.1.type' is not one of the allowed values ['text','image_url']"
    if "gpt-oss" in request["model"] and request.get("reasoning_effort") == "none":
        yield "`reasoning_effort` must be one of `low`, `medium`, or `high`"
    if "gpt-oss" in request["model"] and parts(request, "image_url"):
        yield "messages[1].content must be a string"


def _groq(request):
    yield from _cerebras(request)
    if "qwen" in request["model"] and len(parts(request, "image_url")) > 3:
        yield "Too many images provided.  This model supports up to 3 images"
    if any("name" in message for message in request["messages"]):
        yield "property 'name' is unsupported"
    if "response_format" in request and request.get("stream"):
        yield "response_format does not support streaming"
    if any(tool["function"]["parameters"].get("required") == [] for tool in request.get("tools", ())):
        yield "invalid JSON schema for tool: 'required' present but 'properties' is missing"


def _gemini(request):
    yield from _chat(request)
    if parts(request, "file"):
        yield "Invalid content part type: file"
    if any("extra_content" not in m["tool_calls"][0] for m in request["messages"] if "tool_calls" in m):
        yield "Function call is missing a thought_signature in functionCall parts."


def _responses(request):
    yield from _unknown(request, RESPONSES_KEYS)
    yield from _tools(request)
    yield from _strict(request.get("text", {}).get("format", {}))
    for tool in request.get("tools", ()):
        yield from _strict({"strict": tool.get("strict", True), "schema": tool["parameters"]})
    if parts(request, "text", "image_url", "file"):
        yield "Invalid value. Supported values are: 'input_text', 'input_image', 'input_file'."
    calls, outputs = ({item["call_id"] for item in parts(request, kind)} for kind in FUNCTION_ITEMS)
    if calls != outputs:
        yield "No tool output found for function call."


FUNCTION_ITEMS = ("function_call", "function_call_output")


def _bedrock(request):
    yield from _responses(request) if request.path.endswith("/responses") else _chat(request)
    if parts(request, "file"):
        yield "Invalid content part type: file"


def _anthropic(request):
    yield from _unknown(request, MESSAGES_KEYS)
    yield from _tools(request)
    if (unions := sum("anyOf" in part for part in objects_in(request.get("output_config")))) > 16:
        yield f"Schemas contains too many parameters with union types ({unions} parameters with type arrays or anyOf)."
    thinking = request.get("thinking", {})
    if "haiku-4-5" in request["model"] and "effort" in request.get("output_config", {}):
        yield "This model does not support the effort parameter."
    if "-4-5" in request["model"] and thinking.get("type") == "adaptive":
        yield "adaptive thinking is not supported on this model"
    if re.search("-4-[78]", request["model"]) and thinking.get("type") == "enabled":
        yield '"thinking.type.enabled" is not supported for this model.'
    if "budget_tokens" in thinking and not 1024 <= thinking["budget_tokens"] < request["max_tokens"]:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."
    if "max_tokens" not in request or "anthropic-version" not in request.headers:
        yield "max_tokens and anthropic-version: Field required"
    if request.get("output_config", {}).get("effort") == "none":
        yield "output_config.effort: Input should be 'low', 'medium', 'high', 'xhigh' or 'max'"
    if sum("cache_control" in block for block in objects_in(request)) > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."
    if any(not block["text"].strip() for block in parts(request, "text")):
        yield "messages: text content blocks must contain non-whitespace text"
    uses = {block["id"] for block in parts(request, "tool_use")}
    if uses != {block["tool_use_id"] for block in parts(request, "tool_result")}:
        yield "`tool_use` ids were found without `tool_result` blocks immediately after"
    if not all(re.fullmatch(r"[a-zA-Z0-9_-]+", id) for id in uses):
        yield "tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
    if uses and "tools" not in request:
        yield "Requests which include `tool_use` or `tool_result` blocks must define `tools`."


def _ollama(request):
    for message in request["messages"]:
        arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        if not (isinstance(message["content"], str) and all(isinstance(one, dict) for one in arguments)):
            yield "json: cannot unmarshal into Go struct field ChatRequest.messages"
        if any(image.startswith("data:") for image in message.get("images", ())):
            yield "illegal base64 data at input byte 4"
    if request.get("think") == "none":
        yield 'invalid think value: "none" (must be "high", "medium", "low", true, or false)'


def _openrouter(request):
    yield from _chat(request, CHAT_KEYS | {"reasoning"})
    if sum("cache_control" in block for block in objects_in(request)) > 4:
        yield "A maximum of 4 blocks with cache_control may be provided."


RULES = {
    "groq": _groq,
    "cerebras": _cerebras,
    "gemini": _gemini,
    "ollama": _ollama,
    "openai": _responses,
    "anthropic": _anthropic,
    "azure": _responses,
    "bedrock": _bedrock,
    "openrouter": _openrouter,
}


class AnthropicCache:
    """Gives replies with the usage of Anthropic's cache. A token is four characters.

    A prompt is its tools, its system and its messages, block by block. It is stored up to each marked block, from
    1,024 tokens on. From each mark, the service looks twenty blocks back for a stored prompt.
    """

    def __init__(self, reply):
        self.reply, self.stored = reply, set()

    def __call__(self, request):
        blocks = [*request.get("tools", ()), *request.get("system", ())]
        blocks += [{"role": turn["role"], **block} for turn in request["messages"] for block in turn["content"]]
        prefixes, digest, tokens = [], hashlib.sha256(), 0
        for block in blocks:
            text = json.dumps({key: value for key, value in block.items() if key != "cache_control"})
            digest.update(text.encode())
            tokens += len(text) // 4
            prefixes.append((tokens, digest.hexdigest()))
        marks = [index for index, block in enumerate(blocks) if "cache_control" in block]
        looked_at = {prefix for mark in marks for prefix in prefixes[max(0, mark - 19) : mark + 1]}
        read = max((size for size, _ in looked_at & self.stored), default=0)
        new = {prefixes[mark] for mark in marks if prefixes[mark][0] >= 1024}
        self.stored |= new
        written = max((size for size, _ in new), default=read) - read
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        usage |= {"input_tokens": tokens - read - written, "output_tokens": 10}
        response = render(self.reply(request), request)
        return replace(response, body=response.body | {"usage": usage})
