"""The page at `/`. Its script talks to the routes for runs, as any client would, and to two of its own."""

import secrets
from importlib.resources import files
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from microcrew.serve.guard import KnownCaller
from microcrew.serve.job import Job
from microcrew.serve.orders import digest
from microcrew.serve.service import Service
from microcrew.views import pages, values, words

# No other site may frame the page, where it could trick a person into pressing Approve.
HEADERS = {"Content-Security-Policy": "frame-ancestors 'self'", "Referrer-Policy": "no-referrer"}


def page_routes(service: Service) -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    script = Markup(files("microcrew.serve").joinpath("templates/chat.js").read_text(encoding="utf-8"))

    @routes.get("/")
    async def page() -> HTMLResponse:
        nonce = secrets.token_hex(16)
        html = pages.render("chat.html", "microcrew.serve", crew=service.crew.name, script=script, nonce=nonce)
        return HTMLResponse(html, headers=HEADERS)

    @routes.get("/page/owner")
    async def owner(caller: KnownCaller) -> str:
        """Tells the page that it is let in, and whether the conversation that it has kept is this caller's."""
        return digest(service.crew.name, caller.user)

    @routes.get("/page/replies/{run_id}")
    async def reply(run_id: str, caller: KnownCaller) -> dict[str, Any]:
        job = await service.known(caller, run_id)
        question = next(({"id": asked.id, "approval": asked.approval} for asked in job.questions), None)
        return {"status": job.status, "html": _reply(job), "question": question}

    return routes


def _reply(job: Job) -> str:
    output = job.end.output if job.end else None
    text, attachments = values.readable(output, indent=2)
    return pages.render(
        "reply.html",
        "microcrew.serve",
        job=job,
        text=text,
        is_prose=isinstance(output, str),
        attachments=attachments,
        spelled_out=words.spelled_out,
    )
