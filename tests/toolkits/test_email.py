import imaplib
import socketserver
import threading
from email import message_from_bytes, policy
from email.message import EmailMessage

import pytest

from microcrew import Agent, ConfigError, Crew, ToolError
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Email
from microcrew.toolkits import email as email_module
from tests.mail_server import ADDRESS, PASSWORD, mail_server


def letter(subject, text, **options):
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "Büro <office@example.test>", ADDRESS, subject
    message.set_content(text, **options)
    return message


@pytest.fixture(scope="module")
def server(program):
    with mail_server(program("dovecot")) as server:
        invoice = letter("Invoice for März", "Please pay 40 € by Friday.", charset="iso-8859-15")
        invoice.add_attachment(b"%PDF", maintype="application", subtype="pdf", filename="invoice.pdf")
        server.deliver(invoice)
        server.deliver(letter("News", "<style>p{}</style><p>Fish &amp; chips</p><p>on Friday</p>", subtype="html"))
        server.deliver("From: a@\nSubject: Grüße\nDate: never\n\nraw".encode())
        for number in range(11):
            server.deliver(letter(f"Filler {number}", "Nothing."))
        yield server


@pytest.fixture
def mail(server):
    server.sent.clear()
    return server


def number_of(email, query):
    (line,) = email.search_email(query).splitlines()
    return int(line.split()[0].removeprefix("#"))


@pytest.mark.parametrize("starttls", [False, True])
def test_a_mail_is_found_read_and_left_unread(mail, starttls):
    email = Email(**mail.settings(starttls))
    text = email.read_email.run(number=number_of(email, "friday märz"))
    assert "From: Büro <office@example.test>" in text
    assert "Attachment: invoice.pdf" in text
    assert text.endswith("Please pay 40 € by Friday.")
    assert "Invoice" in email.search_email("invoice", unread_only=True)


def test_a_listing_gives_the_newest_and_says_how_many_there_are(mail):
    lines = Email(**mail.settings()).search_email().splitlines()
    assert [line.split()[0] for line in lines[:-1]] == [f"#{number}" for number in range(14, 4, -1)]
    assert lines[-1] == "[The newest 10 of 14.]"


def test_an_inbox_is_searched_in_ranges_so_that_no_answer_is_too_long(mail, monkeypatch):
    email = Email(**mail.settings())
    whole = [email.search_email(query) for query in ("", "filler nothing", "märz", "unheard")]
    monkeypatch.setattr(email_module, "SEARCHED_AT_ONCE", 4)
    answers, uid = [], imaplib.IMAP4.uid

    def recorded(self, command, *arguments):
        status, data = uid(self, command, *arguments)
        if command == "SEARCH":
            answers.append(data[0].split())
        return status, data

    monkeypatch.setattr(imaplib.IMAP4, "uid", recorded)
    assert [email.search_email(query) for query in ("", "filler nothing", "märz", "unheard")] == whole
    assert max(map(len, answers)) == 4


def test_a_server_that_knows_only_ascii_finds_ascii_words_and_says_so_of_others(mail, monkeypatch):
    uid = imaplib.IMAP4.uid

    def as_outlook(self, *command):  # Dovecot refuses this charset with the code that Outlook gives to UTF-8
        return uid(self, *(word.replace("UTF-8", "UNKNOWN") for word in command))

    monkeypatch.setattr(imaplib.IMAP4, "uid", as_outlook)
    assert "Invoice" in Email(**mail.settings()).search_email("invoice")
    with pytest.raises(ToolError, match="ASCII words only, and 'März'"):
        Email(**mail.settings()).search_email("März")


def test_html_and_broken_mail_are_read_as_text(mail):
    email = Email(**mail.settings())
    assert email.read_email(number_of(email, "chips")).split()[-6:] == ["News", "Fish", "&", "chips", "on", "Friday"]
    assert "Subject: Grüße" in email.read_email(number_of(email, "raw"))


@pytest.mark.parametrize("query", ['x" OR ALL "', "x\r\nA1 LOGOUT", "{5} (ALL) \\"])
def test_a_query_is_only_ever_words_to_look_for(mail, query):
    assert Email(**mail.settings()).search_email(query) == "No emails match."


@pytest.mark.parametrize("number", [999, 0, -1])
def test_an_unknown_number_points_to_the_search(mail, number):
    with pytest.raises(ToolError, match="no email .* search_email"):
        Email(**mail.settings()).read_email(number)


@pytest.mark.parametrize("starttls", [False, True])
def test_a_mail_arrives_as_it_was_written(mail, starttls):
    body = "Grüße\n.\nBcc: other@example.test\n"
    said = Email(**mail.settings(starttls)).send_email("Sales <a@example.test>; b@example.test", "Café", body)
    (envelope,) = mail.sent
    message = message_from_bytes(envelope.content, policy=policy.default)
    assert said == "Sent to a@example.test, b@example.test."
    assert (envelope.mail_from, envelope.rcpt_tos) == (ADDRESS, ["a@example.test", "b@example.test"])
    assert (message["Subject"], message.get_content().replace("\r\n", "\n")) == ("Café", body)


def test_a_refused_recipient_is_named(mail):
    said = Email(**mail.settings()).send_email("a@example.test, nobody@example.test", "Hi", "Text")
    assert said == "Sent to a@example.test. The server refused nobody@example.test."


@pytest.mark.parametrize(
    ("to", "subject"),
    [
        ("a@example.test\r\nBcc: b@example.test", "Hi"),
        ("a@example.test", "Hi\nBcc: b@example.test"),
        ("a@example.test <b@example.test>", "Hi"),
        ("the boss", "Hi"),
        ("", "Hi"),
    ],
)
def test_a_doubtful_recipient_or_subject_sends_nothing(mail, to, subject):
    with pytest.raises(ToolError, match="one line|not an email address"):
        Email(**mail.settings()).send_email(to, subject, "Text")
    assert mail.sent == []


def test_an_encoded_line_break_in_a_subject_adds_no_header(mail):
    Email(**mail.settings()).send_email("a@example.test", "=?utf-8?q?Hi=0D=0ACc:_b@example.test?=", "Text")
    assert "Cc" not in message_from_bytes(mail.sent[0].content)


@pytest.mark.parametrize("starttls", [False, True])
@pytest.mark.parametrize("fault", ["unknown root", "other name"])
def test_a_certificate_that_does_not_verify_stops_everything(mail, starttls, fault):
    settings = mail.settings(starttls)
    renamed = {kind: settings[kind].replace("127.0.0.1", "localhost") for kind in ("imap", "smtp")}
    email = Email(**settings | ({"ca_file": None} if fault == "unknown root" else renamed))
    for use in (email.search_email, lambda: email.send_email("a@example.test", "Hi", "Text")):
        with pytest.raises(ToolError, match="CERTIFICATE_VERIFY_FAILED.*ca_file"):
            use()
    assert mail.sent == []


def test_a_server_without_starttls_never_gets_the_password():
    heard = []

    class Plain(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 ready\r\n")
            for line in self.rfile:
                heard.append(line.split()[0].upper())
                self.wfile.write(b"250-hello\r\n250 AUTH PLAIN\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Plain) as plain:
        threading.Thread(target=plain.handle_request, daemon=True).start()
        email = Email(ADDRESS, smtp=f"smtp://127.0.0.1:{plain.server_address[1]}", password=PASSWORD)
        with pytest.raises(ToolError, match="STARTTLS"):
            email.send_email("a@example.test", "Hi", "Text")
    assert set(heard) <= {b"EHLO", b"QUIT"}


def test_a_wrong_password_is_reported_and_never_shown(mail):
    email = Email(**mail.settings(password="wrong-horse"))
    for use in (email.search_email, lambda: email.send_email("a@example.test", "Hi", "Text")):
        with pytest.raises(ToolError, match="Authentication") as caught:
            use()
        assert "wrong-horse" not in f"{caught.value} {email!r} {email.tools}"


def test_the_password_comes_from_the_environment_when_it_is_needed(mail, monkeypatch):
    email = Email(**mail.settings(password=None, password_env="WORK_MAIL"))
    with pytest.raises(ConfigError, match="WORK_MAIL"):
        email.search_email()
    monkeypatch.setenv("WORK_MAIL", PASSWORD + "\n")
    assert "Invoice" in email.search_email("invoice")


def test_each_server_brings_its_tools_and_only_sending_needs_approval():
    def offered(**servers):
        return {each.name: each.approve for each in Email(ADDRESS, **servers).tools}

    assert offered(imap="127.0.0.1") == {"search_email": False, "read_email": False}
    assert offered(smtp="127.0.0.1:587") == {"send_email": True}
    for servers in ({}, {"imap": "smtp://127.0.0.1"}, {"smtp": "127.0.0.1:port"}):
        with pytest.raises(ConfigError, match="HOST"):
            offered(**servers)


@pytest.mark.parametrize("approved", [False, True])
@pytest.mark.parametrize("reach", [lambda email: email, lambda email: email.send_email])
def test_an_agent_sends_only_what_a_person_approves(mail, reach, approved):
    asked = []
    llm = ScriptedLLM([call("send_email", to="a@example.test", subject="Hi", body="Text"), "Done."])
    with Crew(llm=llm, verbose=False, on_question=lambda question: asked.append(question) or approved) as crew:
        Agent("Mailer", "You send mail.", "Say hello.", tools=reach(Email(**mail.settings())))
    crew.run()
    assert (len(asked), len(mail.sent)) == (1, approved)
