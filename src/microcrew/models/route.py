"""The way to one model: an `LLM` resolved against the environment at the start of a run."""

from __future__ import annotations

import importlib
import importlib.util
from collections import defaultdict
from typing import cast

from microcrew.models import providers, transport
from microcrew.models.account import Account, account_for
from microcrew.models.address import read_address
from microcrew.models.attachments import Documents
from microcrew.models.credentials import Credentials, first_set
from microcrew.models.formats import Encoded, Format
from microcrew.models.llm import LLM, StandIn
from microcrew.models.prices import Prices
from microcrew.models.trimming import Cuts
from microcrew.records.calls import Path
from microcrew.records.errors import ConfigError, require
from microcrew.records.messages import ToolSpec


class Route:
    """If no request along it could succeed, `problem` says why."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.provider, self.model = llm.target()
        self.name = llm.name
        self.identity = llm.identity()
        self.format = cast(Format, importlib.import_module(f"microcrew.models.formats.{self.provider.format}"))
        self.network = transport.network_settings()
        self.account = Account()
        self.problem = ""
        given = (llm.base_url or "").strip() or first_set(self.provider.url_variables) or self.provider.url
        try:
            self.aim(self.provider.read_url(given) if given else "")
            self._check()
        except ConfigError as error:
            self.problem = str(error)
        self.issuer = f"{self.name} at {self.address.url}" if llm.base_url else self.name
        self.prices = Prices(llm, self.address)

        # What the run has found out about its conversations with this model.
        self.cuts = Cuts()
        self.documents = Documents(self.provider.reads_pdfs)
        self.encoded: defaultdict[Path, Encoded] = defaultdict(Encoded)  # of the agents that are between rounds
        self.sees: bool | None = None
        self.stale: set[str] = set()  # signed reasoning that the service takes no more
        self.cached_tools: dict[Path, tuple[ToolSpec, ...]] = {}  # those that open an agent's cached prompt

    def aim(self, url: str, key: str = "") -> None:
        """Point it at an address. The embedded model has an address and a key only once it is started."""
        self.address = read_address(url, self.provider.path)
        self.credentials = Credentials(self.llm, self.provider, self.address)
        self.credentials.key = key or self.credentials.key
        if not isinstance(self.llm, StandIn):
            self.account = account_for(self.address.endpoint, self.model, self.credentials.owner)

    @property
    def by_text(self) -> bool:
        """Whether tools go by the text protocol."""
        if self.llm.tool_protocol != "auto":
            return self.llm.tool_protocol == "text"
        return self.provider.embedded or not self.account.has_tools

    @property
    def hint(self) -> str:
        """The end of any error's message, if the model's name seems to lack its prefix."""
        meant = providers.meant(self.model) if self.llm.is_bare else ""
        return f' A name with no prefix goes to Groq: did you mean "{meant}"?' if meant else ""

    def _check(self) -> None:
        provider = self.provider
        if provider.needs and not importlib.util.find_spec(provider.needs):
            require(provider.needs, provider.name)
        if provider.embedded or isinstance(self.llm, StandIn):
            return
        if not self.model:
            raise ConfigError(f'"{self.llm.model}" names no model. Write its name after the colon.')
        if self.llm.base_url and not self.address.valid:
            raise ConfigError(f'base_url is no address for {self.name}. Write it like "http://localhost:8000/v1".')
        if not self.address.valid:
            variable = provider.url_variables[0]
            raise ConfigError(f'{self.name} needs an address. Set {variable} to one like "{provider.url_example}".')
        if self.credentials.missing:
            variable = self.credentials.variable
            raise ConfigError(f"{self.name} needs a key. Set {variable}, or pass LLM(..., api_key=...).{self.hint}")
        if self.hint and self.address.url == provider.url:  # a gateway may know such a name
            raise ConfigError(f'"{self.model}" seems to be another provider\'s model, so nothing was sent.{self.hint}')
