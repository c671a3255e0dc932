import pytest

from microcrew import Agent, Crew, RunError
from microcrew._models import retry
from tests.models.services import RULES, refusal


class Service:
    """A one-agent crew in front of the loopback server, by one provider's route, streamed or not."""

    def __init__(self, server, provider="", streamed=False):
        self.server, self.provider, self.streamed = server, provider, streamed
        self.requests, self.events, self.added = server.requests, [], []

    def llm(self, name="test-model", **settings):
        paths = {"groq": "", "azure": "", "bedrock": "/openai/v1", "openrouter": "/api/v1"}
        settings = {"base_url": self.server.root + paths.get(self.provider, "/v1"), **settings}
        return self.server.llm(f"{self.provider}:{name}".removeprefix(":"), **settings)

    def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        self.added.append((a, b))
        return a + b

    def run(self, *replies, task="Do it.", inputs=None, **settings):
        """The result, whether the run succeeded or not. One function stands for all the replies."""
        self.server.reply = replies[0] if len(replies) == 1 and callable(replies[0]) else list(replies)
        self.server.refusal = lambda request: refusal(self.provider, request)
        with Crew(verbose=False, on_event=self.events.append) as crew:
            Agent("Clerk", "You help.", task, **{"llm": self.llm(), **settings})
        try:
            return list(crew.stream(inputs))[-1].result if self.streamed else crew.run(inputs)
        except RunError as error:
            self.error = error
            return error.result

    def of(self, kind):
        return [event for event in self.events if event.kind == kind]

    @property
    def told(self):
        """The last thing that the model was told."""
        return self.requests[-1]["messages"][-1]["content"]


def _service(providers, ways):
    cases = [(provider, streamed) for provider in providers for streamed in ways]

    @pytest.fixture(
        params=cases, ids=[f"{provider or 'server'}{'-streamed' * streamed}" for provider, streamed in cases]
    )
    def fixture(request, model_server):
        return Service(model_server, *request.param)

    return fixture


service = _service(["", "groq"], [False, True])
streaming = _service(["", "groq"], [True])
transport = _service(["", "groq", "openai", "anthropic"], [False])
provider = _service(["", *RULES], [False, True])
unstreamed = _service(["", *RULES], [False])


@pytest.fixture
def at(model_server):
    """Makes a `Service` for one provider."""
    return lambda provider="", streamed=False: Service(model_server, provider, streamed)


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "BACKOFF", 0.0001)
