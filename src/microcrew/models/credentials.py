"""A model's key and headers: where they come from, how they are sent, and keeping them out of all that is shown."""

from __future__ import annotations

import inspect
import os
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from microcrew import bridge
from microcrew.models.address import Address
from microcrew.models.llm import LLM, FromEnvironment, fits_a_header
from microcrew.models.providers import Provider
from microcrew.records.errors import ConfigError, ModelError, describe
from microcrew.records.values import without


def first_set(variables: Iterable[str]) -> str:
    """The value of the first of these variables that has one."""
    values = (os.environ.get(variable, "").strip() for variable in variables)
    return next(filter(None, values), "")


class Credentials:
    """What the environment and an `LLM` give at the start of a run. Raises a `ConfigError` if they can't be sent."""

    def __init__(self, llm: LLM, provider: Provider, address: Address) -> None:
        self._name, self._provider, self._login = llm.name, provider, address.login
        self._ask = llm._api_key if callable(llm._api_key) else None
        self._own_headers = {name: _value(value) for name, value in llm._headers.items()}
        self.key = "" if self._ask else _value(llm._api_key)
        self.variable = ""  # where the key is looked for, if it was not given
        if provider.key_variables and not (self.key or self._ask or llm.base_url):
            self.variable = provider.key_variables[0]
            self.key = first_set(provider.key_variables)
        if not all(map(fits_a_header, (self.key, *self._own_headers.values()))):
            raise ConfigError(f"The key for {llm.name} holds a line break or a stray character. Copy it again.")
        values = self._own_headers.values()
        self._secrets = [*values, *(value.rpartition(" ")[2] for value in values), *address.secrets]
        self._recent_keys: deque[str] = deque(maxlen=1000)  # those of requests that may still be in flight

    @property
    def missing(self) -> bool:
        by_header = any(re.search("auth|key|token", name, re.IGNORECASE) for name in self._own_headers)
        return bool(self.variable) and not (self.key or by_header or self._provider.self_hosted)

    @property
    def owner(self) -> tuple[Any, ...]:
        """What tells one account from another."""
        return self.key, self._login, id(self._ask), tuple(self._own_headers.items())

    async def headers(self) -> dict[str, str]:
        """The headers of the next request."""
        key = await self._fresh_key() if self._ask else self.key
        headers = {"Content-Type": "application/json", "Accept-Encoding": "gzip"}
        if key or self._login:
            headers["Authorization"] = f"Bearer {key}" if key else f"Basic {self._login}"
        if key and self._provider.key_header:
            headers[self._provider.key_header] = key
        for name, value in self._own_headers.items():
            headers = {other: kept for other, kept in headers.items() if other.lower() != name.lower()}
            headers[name] = value
        return headers

    async def _fresh_key(self) -> str:
        assert self._ask
        failure = ""
        try:
            key = await bridge.call(self._ask)
            if inspect.isawaitable(key):
                key = await key
        except Exception as error:
            failure = self.scrub(describe(error))  # raised outside this block, so that it has no chain
        if failure:
            raise ModelError(f"The api_key function of {self._name} raised {failure}. Mend it, and resume the run.")
        if not (isinstance(key, str) and key.strip() and fits_a_header(key.strip())):
            raise ConfigError(f"The api_key function of {self._name} must return the key, as one line of text.")
        if key.strip() not in self._recent_keys:
            self._recent_keys.append(key.strip())
        return key.strip()

    def scrub(self, text: str) -> str:
        """A text without these credentials, or those of any address in it."""
        text = without((self.key, *self._recent_keys, *self._secrets), text)
        return re.sub(r"://[^/\s@]{1,500}@", "://", text)


def _value(given: Any) -> str:
    return given.read() if isinstance(given, FromEnvironment) else (given or "").strip()
