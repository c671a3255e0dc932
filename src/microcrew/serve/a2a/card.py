"""A crew's agent card. It names the crew's members, and keeps their prompts to itself."""

from a2a import types
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from starlette.responses import JSONResponse

from microcrew.crew import Crew

TEXT_AND_DATA = ["text/plain", "application/json"]
FILES = ["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]


def card_of(crew: Crew, address: str, is_guarded: bool) -> JSONResponse:
    members = [plan.name for plan in crew.prepare_run().plan.members.values()]
    description = f"The crew {crew.name}: {', '.join(members)}."
    card = types.AgentCard(
        name=crew.name,
        description=description,
        version="1",
        supported_interfaces=[
            types.AgentInterface(url=address, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        default_input_modes=TEXT_AND_DATA + FILES,
        default_output_modes=TEXT_AND_DATA + FILES,
        skills=[types.AgentSkill(id="run", name=crew.name, description=description, tags=members)],
    )
    if is_guarded:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    return JSONResponse(agent_card_to_dict(card))
