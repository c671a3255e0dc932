"""A service's address, taken apart into what may be shown and stored, and what is secret."""

from __future__ import annotations

import base64
import functools
from urllib.parse import parse_qsl, unquote, urlsplit

from microcrew.records.record import Record, record


@record
class Address(Record):
    url: str = ""  # the base URL with no credentials, fit to be shown and stored
    endpoint: str = ""  # where requests go
    login: str = ""  # the user and password, encoded for Basic authentication
    secrets: tuple[str, ...] = ()
    valid: bool = False
    on_this_machine: bool = False


@functools.lru_cache(maxsize=64)
def read_address(given: str, path: str) -> Address:
    """`path` is that of the endpoint. People give an address with none of it, all of it, or up to its version."""
    try:
        parts = urlsplit(given)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return Address()
    login, _, host = parts.netloc.rpartition("@")
    version = "".join(path.partition("/v1")[:2])
    base_path = parts.path.rstrip("/").removesuffix(path).removesuffix(version)
    url = parts._replace(netloc=host, path=base_path, query="", fragment="").geturl()
    basic = base64.b64encode(unquote(login).encode()).decode()
    password = unquote(login.rpartition(":")[2])
    return Address(
        url=url,
        endpoint=f"{url}{path}?{parts.query}".removesuffix("?"),
        login=basic,
        secrets=(basic, password, parts.query, *(value for _, value in parse_qsl(parts.query))),
        valid=valid and " " not in url,
        on_this_machine=parts.hostname in ("127.0.0.1", "::1", "localhost"),
    )
