"""The floor: a hand-written tool loop on bare aiohttp."""

import json

from workloads import KEY, MODEL, SYSTEM, by_hand

ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {
        "type": "object",
        "properties": {
            "a": {"type": "integer", "description": "The first number."},
            "b": {"type": "integer", "description": "The second number."},
        },
        "required": ["a", "b"],
    },
}
READ_PAGE = {
    "name": "read_page",
    "description": "Read one page of the handbook.",
    "parameters": {
        "type": "object",
        "properties": {"page": {"type": "integer", "description": "The page's number."}},
        "required": ["page"],
    },
}
SCHEMAS = {"add": ADD, "read_page": READ_PAGE}


async def assembled(lines):
    """The completion that the lines of a stream add up to."""
    message = {"role": "assistant", "content": ""}
    async for line in lines:
        if line[6:7] not in ("{", b"{"):
            continue
        delta = json.loads(line[6:])["choices"][0]["delta"]
        message["content"] += delta.get("content", "")
        for call in delta.get("tool_calls", ()):
            if "id" in call:
                message["tool_calls"] = [call]
            else:
                message["tool_calls"][0]["function"]["arguments"] += call["function"]["arguments"]
    return {"choices": [{"message": message}]}


def builder(post):
    def build(graph, tools):
        functions = {tool.__name__: tool for tool in tools}
        offer = {"tools": [{"type": "function", "function": SCHEMAS[name]} for name in functions]} if tools else {}

        async def ask(node, prompt):
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
            while True:
                reply = (await post({"model": MODEL, "messages": messages, **offer}))["choices"][0]["message"]
                if not reply.get("tool_calls"):
                    return reply["content"]
                messages.append(reply)
                for call in reply["tool_calls"]:
                    value = functions[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(value)})

        return by_hand(graph, ask)

    return build


async def connect(url, workload):
    import aiohttp  # here, since the other floor shares this file

    async def post(body):
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            return await response.json()

    async def stream(body):
        async with session.post(f"{url}/v1/chat/completions", json=body | {"stream": True}) as response:
            response.raise_for_status()
            return await assembled(response.content)

    connector, headers = aiohttp.TCPConnector(limit=0), {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        yield builder(stream if workload == "rounds" else post)
