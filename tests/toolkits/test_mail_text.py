import base64
import codecs
from email.message import EmailMessage

import pytest
import webencodings

from microcrew.toolkits import Email
from microcrew.toolkits.text import codec_for
from tests.mail_server import mail_server


@pytest.fixture(scope="module")
def read(program):
    """Delivers a mail, and returns what `read_email` makes of it."""
    with mail_server(program("dovecot")) as server:
        email, delivered = Email(**server.settings()), []

        def read(message):
            server.deliver(message)
            delivered.append(message)
            return email.read_email(len(delivered))

        yield read


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("windows-874", "cp874", "สวัสดี"),
        ("gb2312", "gbk", "陶喆你好"),
        ("ks_c_5601-1987", "cp949", "똠방각하"),
        ("Shift_JIS", "cp932", "髙橋①"),
        ("iso-8859-1", "cp1252", "“5€”"),
        ("utf-7", "utf-7", "Grüße"),
    ],
)
def test_the_body_the_subject_and_a_files_name_are_read_as_a_mail_program_shows_them(read, label, codec, text):
    encoded = base64.b64encode(text.encode(codec)).decode()
    escaped = "".join(f"%{byte:02X}" for byte in text.encode(codec))
    message = (
        f"Subject: =?{label}?B?{encoded}?=\nContent-Type: multipart/mixed; boundary=x\n\n"
        f"--x\nContent-Type: text/plain; charset={label}\nContent-Transfer-Encoding: base64\n\n{encoded}\n"
        f"--x\nContent-Disposition: attachment; filename*={label}''{escaped}\n\n.\n--x--\n"
    )
    assert read(message.encode()) == f"Subject: {text}\nAttachment: {text}\n\n{text}"


def test_an_unknown_charset_is_named_and_the_rest_is_read(read):
    text = read(b"Content-Type: text/plain; charset=unknown-8bit\n\nPay 40 \xa4")
    assert "'unknown-8bit' is unknown" in text and "Pay 40" in text


@pytest.mark.parametrize("plain", ["", " \n\xa0\n"])
def test_a_blank_plain_part_gives_way_to_the_html_part(read, plain):
    message = EmailMessage()
    message.set_content(plain)
    message.add_alternative("<p>Pay 40 EUR by Friday.</p>", subtype="html")
    assert read(message).strip() == "Pay 40 EUR by Friday."


def test_html_is_read_as_it_is_shown(read):
    html = """<title>Tab</title><!-- <p>if a > b</p> --><style>p {}</style><p title="a > b">1 < 2 and
    un<b>broken</b> &amp; whole<br>Next</p><table><tr><td>Tea<td>4<tr><td>Milk<td>2</table><pre>a\nb</pre>"""
    text = read(f"Content-Type: text/html\n\n{html}".encode())
    assert text.strip().splitlines() == ["1 < 2 and unbroken & whole", "Next", "| Tea | 4 |", "| Milk | 2 |", "a", "b"]


def test_every_label_of_the_encoding_standard_is_known():
    for label in webencodings.LABELS:
        expected = webencodings.lookup(label).codec_info.name
        if expected not in ("replacement", "x-user-defined"):  # a browser shows no text for these
            assert codecs.lookup(codec_for(label)).name == expected.replace("gbk", "gb18030"), label
