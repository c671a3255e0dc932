"""`Email`: reading and searching by IMAP, and sending by SMTP, always over verified TLS."""

from __future__ import annotations

import html
import imaplib
import os
import re
import smtplib
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email import message_from_bytes, policy, utils
from email.message import EmailMessage
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from microcrew.records.codec import valid_unicode
from microcrew.records.errors import ConfigError, ToolError, describe
from microcrew.toolkits.files import part_of
from microcrew.tools.tool import tool

PORTS = {"imaps": 993, "imap": 143, "smtps": 465, "smtp": 587}
LISTED = 10
MAX_BYTES = 2_000_000  # of a message; its text comes before its attachments
ADDRESS = re.compile(r"[\w.!#$%&'*+/=^`{|}~-]+@[\w-]+(\.[\w-]+)*")


class Email:
    """One mail account. `imap` gives the tools that read, and `smtp` the one that sends, after a person's approval."""

    def __init__(
        self,
        address: str,
        *,
        imap: str | None = None,
        smtp: str | None = None,
        username: str | None = None,
        password: str | None = None,
        password_env: str = "EMAIL_PASSWORD",
        ca_file: str | Path | None = None,
        timeout: float = 30,
    ) -> None:
        if not (imap or smtp) or not ADDRESS.fullmatch(address):
            raise ConfigError('Email needs an address and a server: Email("me@example.com", imap="HOST", smtp="HOST").')
        self.address, self.username, self.ca_file, self.timeout = address, username or address, ca_file, timeout
        self._servers = {kind: _server(kind, given) for kind, given in (("imap", imap), ("smtp", smtp)) if given}
        self._password, self._password_env = password, password_env
        self.tools = ([self.search_email, self.read_email] if imap else []) + ([self.send_email] if smtp else [])

    @tool
    def search_email(self, query: str = "", unread_only: bool = False) -> str:
        """List the newest emails in the inbox.

        Args:
            query: Words to look for. Leave out to list all.
        """
        with self._inbox() as inbox:
            found = set(_ask(inbox, "SEARCH", "UNSEEN" if unread_only else "ALL")[0].split())
            for word in query.split():
                inbox.literal = word.encode()  # type: ignore[assignment]  # sent with its length, so never a command
                found &= set(_ask(inbox, "SEARCH", "CHARSET", "UTF-8", "TEXT")[0].split())
            mails = {n: _fetch(inbox, n, "[HEADER]") for n in sorted(map(int, found), reverse=True)[:LISTED]}
        lines = [f"#{number} {' | '.join(_headers(mail, 'From', 'Date', 'Subject'))}" for number, mail in mails.items()]
        more = f"\n[The newest {LISTED} of {len(found)}.]" if len(found) > LISTED else ""
        return "\n".join(lines) + more or "No emails match."

    @tool
    def read_email(self, number: int, part: int = 1) -> str:
        """Read an email, by its number from search_email."""
        with self._inbox() as inbox:
            mail = _fetch(inbox, number, f"[]<0.{MAX_BYTES}>")
        body = mail.get_body(("plain", "html"))
        try:
            text = body.get_content() if body else ""
        except LookupError as error:
            raise ToolError(f"Email {number} can't be read: {error}. Open it in a mail program.") from None
        if body and body.get_content_subtype() == "html":
            text = re.sub(r"(?is)<(script|style)\b.*?(</\1>|$)", "", text)
            text = html.unescape(
                re.sub(r"<[^<>]*>", "", re.sub(r"(?i)<(br|/?p|/?div|/tr|/t[dh]|/li|/h\d)\b", r"\n\g<0>", text))
            )
        attached = [f"Attachment: {name}" for each in mail.walk() if (name := each.get_filename())]
        lines = [*_headers(mail, "From", "To", "Cc", "Date", "Subject"), *attached, "", *text.strip().splitlines()]
        return part_of(valid_unicode("\n".join(lines)), part)

    @tool(approve=True)
    def send_email(self, to: str, subject: str, body: str) -> str:
        """Send an email."""
        if len(f"{to}{subject}.".splitlines()) > 1:
            raise ToolError("The recipient and the subject must each be one line.")
        entries = re.split("[,;]", re.sub(r'"[^"]*"', "", to).strip(",; "))
        recipients = [re.sub(r"^[^@<>]*<(.*)>$", r"\1", entry.strip()) for entry in entries]
        # An address in a quoted name would mislead the person who approves.
        if len(recipients) != to.count("@") or not all(map(ADDRESS.fullmatch, recipients)):
            raise ToolError(f"{to!r} is not an email address. Give name@example.com, or several with commas between.")
        mail = EmailMessage()
        mail["From"], mail["To"], mail["Date"] = self.address, ", ".join(recipients), utils.formatdate(localtime=True)
        # The library decodes any =?…?= in a subject, and that could hide a line break.
        mail["Subject"] = subject.replace("=?", "= ?")
        mail["Message-ID"] = utils.make_msgid(domain=self.address.partition("@")[2])
        mail.set_content(body, cte="quoted-printable")
        with self._connect("smtp") as (server, password):
            if not password.isascii():
                raise ConfigError("Sending needs a password of ASCII characters. Use an app password.")
            server.login(self.username, password)
            refused = server.send_message(mail, self.address, recipients)
        sent = ", ".join(address for address in recipients if address not in refused)
        return f"Sent to {sent}." + (f" The server refused {', '.join(refused)}." if refused else "")

    @contextmanager
    def _inbox(self) -> Iterator[imaplib.IMAP4]:
        with self._connect("imap") as (server, password):
            server.authenticate("PLAIN", lambda _: f"\0{self.username}\0{password}".encode())
            server.select("INBOX", readonly=True)
            yield server

    @contextmanager
    def _connect(self, kind: str) -> Iterator[tuple[Any, str]]:
        """An encrypted connection, and the password, which no error from within may repeat."""
        import certifi

        if not (password := str(self._password or os.environ.get(self._password_env, "")).strip("\r\n")):
            raise ConfigError(f"Email has no password. Set the environment variable {self._password_env}.")
        host, port, implicit = self._servers[kind]
        server: Any = None
        try:
            tls = ssl.create_default_context(cafile=self.ca_file or certifi.where())
            secure: dict[str, Any] = {"ssl_context" if kind == "imap" else "context": tls}
            plain, wrapped = (imaplib.IMAP4, imaplib.IMAP4_SSL) if kind == "imap" else (smtplib.SMTP, smtplib.SMTP_SSL)
            server = (wrapped if implicit else plain)(host, port, timeout=self.timeout, **secure if implicit else {})
            if not implicit:
                server.starttls(**secure)
            yield server, password
        except (OSError, imaplib.IMAP4.error) as error:
            cause = describe(error).replace(password, "***")
            about = "`ca_file`" if isinstance(error, ssl.SSLCertVerificationError | FileNotFoundError) else "account"
            raise ToolError(f"{kind.upper()} at {host}:{port} failed: {cause}. Check the server and {about}.") from None
        finally:
            with suppress(OSError, imaplib.IMAP4.error):  # a mail that was sent is sent, however the goodbye goes
                if server:
                    server.logout() if kind == "imap" else server.quit()


def _server(kind: str, given: str) -> tuple[str, int, bool]:
    """The host, the port, and whether TLS starts at once rather than by STARTTLS."""
    with suppress(ValueError):
        url = urlsplit(given if "://" in given else f"//{given}")
        scheme = url.scheme or (kind if url.port in (25, 143, 587) else f"{kind}s")
        if url.hostname and not url.username and scheme in (kind, f"{kind}s"):
            return url.hostname, url.port or PORTS[scheme], scheme != kind
    raise ConfigError(f"Write `{kind}` as HOST, HOST:PORT, {kind}s://HOST:PORT (TLS) or {kind}://HOST:PORT (STARTTLS).")


def _ask(inbox: imaplib.IMAP4, *command: str) -> list[Any]:
    status, data = inbox.uid(*command)
    if status != "OK":
        raise inbox.error(data)
    return [item or b"" for item in data]


def _fetch(inbox: imaplib.IMAP4, number: int, section: str) -> EmailMessage:
    for item in _ask(inbox, "FETCH", str(number), f"(BODY.PEEK{section})") if 0 < number < 2**32 else ():
        if isinstance(item, tuple):
            return message_from_bytes(item[1], policy=policy.default)
    raise ToolError(f"There is no email {number}. Use search_email to get the numbers.")


def _headers(mail: EmailMessage, *names: str) -> Iterator[str]:
    for name in names:
        with suppress(ValueError, IndexError, AttributeError):  # one sender's broken header must not hide the inbox
            if value := mail[name]:
                yield f"{name}: {' '.join(value.encode(errors='surrogateescape').decode(errors='replace').split())}"
