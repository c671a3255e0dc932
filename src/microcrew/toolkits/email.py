"""`Email`: reading and searching by IMAP, and sending by SMTP, always over verified TLS."""

from __future__ import annotations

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

from microcrew._sync import call_id
from microcrew._values import valid_unicode
from microcrew.errors import ConfigError, ToolError, describe
from microcrew.toolkits.files import part_of
from microcrew.toolkits.text import codec_for, codec_of_page, decode, html_text
from microcrew.tools import tool

PORTS = {"imaps": 993, "imap": 143, "smtps": 465, "smtp": 587}
LISTED = 10
SEARCHED_AT_ONCE = 50_000  # mails; their numbers come on one line, and imaplib reads no line over a megabyte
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
        self.tools = [self.search_email, self.read_email] if imap else []
        if smtp:
            self.tools.append(self.send_email)

    @tool
    def search_email(self, query: str = "", unread_only: bool = False) -> str:
        """List the newest emails in the inbox.

        Args:
            query: Words to look for. Leave out to list all.
        """
        with self._inbox() as inbox:
            found = set[int]()
            for span in _spans(inbox):
                criteria = [*span, "UNSEEN" if unread_only else "ALL"]
                matches = [_search(inbox, criteria, word) for word in query.split() or [""]]
                found |= set.intersection(*matches)
            newest = sorted(found, reverse=True)[:LISTED]
            mails = {number: _fetch(inbox, number, "[HEADER]") for number in newest}
        lines = [f"#{number} {' | '.join(headers(mail, 'From', 'Date', 'Subject'))}" for number, mail in mails.items()]
        if len(found) > LISTED:
            lines.append(f"[The newest {LISTED} of {len(found)}.]")
        return "\n".join(lines) or "No emails match."

    @tool
    def read_email(self, number: int, part: int = 1) -> str:
        """Read an email, by its number from search_email."""
        with self._inbox() as inbox:
            mail = _fetch(inbox, number, f"[]<0.{MAX_BYTES}>")
        return part_of(mail_text(mail), part)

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
        mail["Message-ID"] = f"<{call_id()}@{self.address.partition('@')[2]}>"  # A repeat is known by this.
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

        password = str(self._password or os.environ.get(self._password_env, "")).strip("\r\n")
        if not password:
            raise ConfigError(f"Email has no password. Set the environment variable {self._password_env}.")
        host, port, implicit = self._servers[kind]
        server: Any = None
        try:
            tls = ssl.create_default_context(cafile=self.ca_file or certifi.where())
            secure: dict[str, Any] = {"ssl_context" if kind == "imap" else "context": tls}
            plain, wrapped = (imaplib.IMAP4, imaplib.IMAP4_SSL) if kind == "imap" else (smtplib.SMTP, smtplib.SMTP_SSL)
            if implicit:
                server = wrapped(host, port, timeout=self.timeout, **secure)
            else:
                server = plain(host, port, timeout=self.timeout)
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


def _spans(inbox: imaplib.IMAP4) -> list[list[str]]:
    """The search keys that cut the inbox into ranges. The newest is first, so that a deletion meanwhile hides none."""
    count = int(inbox.response("EXISTS")[1][-1] or 0)
    if count <= SEARCHED_AT_ONCE:
        return [[]]
    starts = range(1, count + 1, SEARCHED_AT_ONCE)
    ends = [*(start - 1 for start in starts[1:]), "*"]
    return [[f"{start}:{end}"] for start, end in zip(starts, ends, strict=True)][::-1]


def _search(inbox: imaplib.IMAP4, criteria: list[str], word: str) -> set[int]:
    """The numbers of the mails that meet the criteria and hold the word, if there is one."""
    if word:
        inbox.literal = word.encode()  # type: ignore[assignment]  # sent with its length, so never a command
        criteria = [*criteria, "TEXT"]
    if not word.isascii():  # only then, since a server need know no other charset, and Outlook knows none
        criteria = ["CHARSET", "UTF-8", *criteria]
    try:
        return set(map(int, _ask(inbox, "SEARCH", *criteria)[0].split()))
    except inbox.error as error:
        if "BADCHARSET" not in str(error):
            raise
        raise ToolError(f"This server searches for ASCII words only, and {word!r} is none. Try another word.") from None


def _ask(inbox: imaplib.IMAP4, *command: str) -> list[Any]:
    status, data = inbox.uid(*command)
    if status != "OK":
        raise inbox.error(data)
    return [item or b"" for item in data]


def _fetch(inbox: imaplib.IMAP4, number: int, section: str) -> EmailMessage:
    if 0 < number < 2**32:
        for item in _ask(inbox, "FETCH", str(number), f"(BODY.PEEK{section})"):
            if isinstance(item, tuple):
                return parse(item[1])
    raise ToolError(f"There is no email {number}. Use search_email to get the numbers.")


# A mail's headers and body as text, whichever program wrote it.

# A header names its charset as in =?gb2312?B?…?=, or as in filename*=gb2312''…
HEADER_CHARSET = re.compile(r"(?<==\?)[\w.:-]+(?=(\*[\w-]+)?\?[BbQq]\?)|(?<=\*=)[\w.:-]+(?=')")


def parse(data: bytes) -> EmailMessage:
    return message_from_bytes(data, policy=policy.default.clone(header_factory=_header))


def headers(mail: EmailMessage, *names: str) -> list[str]:
    """A line for each of these headers that the mail has."""
    lines = []
    for name in names:
        with suppress(ValueError, IndexError, AttributeError):  # one sender's broken header must not hide the inbox
            if mail[name]:
                value = mail[name].encode(errors="surrogateescape").decode(errors="replace")
                lines.append(f"{name}: {' '.join(value.split())}")
    return lines


def mail_text(mail: EmailMessage) -> str:
    """The headers, the names of the attachments, and the plain part, or the HTML part if that one is blank."""
    attached = [f"Attachment: {part.get_filename()}" for part in mail.walk() if part.get_filename()]
    body = _body(mail, "plain") or _body(mail, "html")
    lines = [*headers(mail, "From", "To", "Cc", "Date", "Subject"), *attached, "", *body.splitlines()]
    return valid_unicode("\n".join(lines))


def _header(name: str, value: str) -> Any:
    relabelled = HEADER_CHARSET.sub(lambda label: codec_for(label[0]) or label[0], value)
    return policy.default.header_factory(name, relabelled)


def _body(mail: EmailMessage, kind: str) -> str:
    part: Any = mail.get_body((kind,))
    if part is None:
        return ""
    data, label = part.get_payload(decode=True), part.get_content_charset()
    codec = codec_for(label)
    if kind == "html":
        codec = codec or codec_of_page(data)
        text = html_text(decode(data, codec))
    else:
        text = decode(data, codec)
    if not text.strip(" \t\r\n\xa0\u200b\u200c\ufeff"):
        return ""
    if label and not codec and not data.isascii():
        return f"[The charset {label!r} is unknown, so some letters may be wrong.]\n{text.strip()}"
    return text.strip()
