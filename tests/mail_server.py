"""Real mail servers on loopback: Dovecot for IMAP and aiosmtpd for SMTP, with a certificate from a private root.

with mail_server(program("dovecot")) as mail:
    mail.deliver(b"Subject: Hello\\n\\nText")
    email = Email(**mail.settings())
"""

import grp
import os
import pwd
import socket
import ssl
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

ADDRESS, PASSWORD = "me@example.test", 'se"cr\\et word'

DOVECOT = """
base_dir = {folder}/run
state_dir = {folder}/state
log_path = {folder}/log
listen = 127.0.0.1
protocols = imap
ssl = required
ssl_cert = <{folder}/server.pem
ssl_key = <{folder}/server.pem
auth_failure_delay = 0
default_internal_user = {user}
default_internal_group = {group}
default_login_user = {user}
first_valid_uid = 1
mail_location = maildir:{folder}/mail
passdb {{
  driver = passwd-file
  args = {folder}/users
}}
userdb {{
  driver = static
  args = uid={user} gid={group} home={folder}/mail
}}
service anvil {{
  chroot =
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {imap}
  }}
  inet_listener imaps {{
    port = {imaps}
  }}
}}
"""


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Mail:
    """`sent` holds the envelopes that the SMTP servers took. They refuse any address that starts with "nobody"."""

    def __init__(self, folder):
        self.folder, self.sent = folder, []
        self.ports = dict(zip(("imap", "imaps", "smtp", "smtps"), free_ports(4), strict=True))

    def settings(self, starttls=False, **changes):
        """Arguments for `Email`."""
        schemes = {kind: kind if starttls else f"{kind}s" for kind in ("imap", "smtp")}
        servers = {kind: f"{scheme}://127.0.0.1:{self.ports[scheme]}" for kind, scheme in schemes.items()}
        return {"address": ADDRESS, "password": PASSWORD, "ca_file": str(self.folder / "ca.pem")} | servers | changes

    def deliver(self, message):
        draft = self.folder / "mail" / "tmp" / str(time.time_ns())
        draft.write_bytes(bytes(message))
        draft.chmod(0o644)
        draft.rename(self.folder / "mail" / "new" / draft.name)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.sent.append(envelope)
        return "250 OK"


def check_login(server, session, envelope, mechanism, login):
    return AuthResult(success=(login.login.decode(), login.password.decode()) == (ADDRESS, PASSWORD), handled=False)


@contextmanager
def mail_server(dovecot):
    with ExitStack() as stack:
        # Not pytest's folder, which is closed to the user that Dovecot becomes, and too long for a socket's name.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        mail, root = Mail(folder), trustme.CA()
        certificate = root.issue_cert("127.0.0.1")
        root.cert_pem.write_to_path(folder / "ca.pem")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")

        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        certificate.configure_cert(tls)
        for scheme, options in {
            "smtp": {"tls_context": tls, "require_starttls": True},
            "smtps": {"ssl_context": tls, "auth_require_tls": False},
        }.items():
            smtp = Controller(mail, "127.0.0.1", mail.ports[scheme], authenticator=check_login, **options)
            smtp.start()
            stack.callback(smtp.stop)

        user = pwd.getpwuid(os.getuid()) if os.getuid() else pwd.getpwnam("nobody")
        for name in ("mail", "mail/new", "mail/cur", "mail/tmp"):
            (folder / name).mkdir()
            os.chown(folder / name, user.pw_uid, user.pw_gid)
        (folder / "users").write_text(f"{ADDRESS}:{{PLAIN}}{PASSWORD}\n")
        group = grp.getgrgid(user.pw_gid).gr_name
        (folder / "conf").write_text(DOVECOT.format(folder=folder, user=user.pw_name, group=group, **mail.ports))
        process = stack.enter_context(subprocess.Popen([dovecot, "-F", "-c", folder / "conf"]))
        stack.callback(process.terminate)
        while True:
            assert process.poll() is None, "Dovecot did not start"
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", mail.ports["imaps"])) == 0:
                    break
            time.sleep(0.02)
        yield mail
