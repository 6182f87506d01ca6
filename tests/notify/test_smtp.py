"""One mail's way to a real SMTP server: the settings, TLS, the login, and its layout."""

import ssl
from urllib.parse import quote

import pytest
import trustme
from click.testing import CliRunner

from gpuwatch.cli import notify
from gpuwatch.config.email import EmailSettings
from gpuwatch.config.load import load_settings
from gpuwatch.config.render import settings_as_toml
from gpuwatch.errors import UserError
from gpuwatch.notify.notification import MessageSection, Notification
from gpuwatch.notify.receivers.registry import receivers_of
from tests.support.mail import MailServer

# aiosmtpd warns of its own attribute, and cannot tell that a connection was encrypted from the start.
pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data", "ignore:Requiring AUTH while not requiring TLS")

NOTE = Notification("run", 1.8e9, "note", "Done", [], recipient="user1")
PASSWORD = "s3cret/p@ss#word"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """The server's context, and the file of the CA that signed it."""
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.cert_pem.write_to_path(ca_file := tmp_path_factory.mktemp("ca") / "ca.pem")
    return context, str(ca_file)


@pytest.fixture
def send(configure):
    return lambda server, note=NOTE, **flags: receivers_of(configure(**server.flags | flags))["email"].send(note)


def login_url(server, password, scheme="smtp"):
    return f"{scheme}://gpus%40example.org:{quote(password, safe='')}@127.0.0.1:{server.port}"


@pytest.mark.parametrize(("scheme", "password"), [("smtp", PASSWORD), ("smtps", "pässwörd")])
def test_it_logs_in_over_tls_and_only_to_a_server_that_it_trusts(send, tls, scheme, password):
    options = {"tls_context": tls[0], "require_starttls": True}
    if scheme == "smtps":
        options = {"ssl_context": tls[0], "auth_require_tls": False}
    with MailServer(("gpus@example.org", password), auth_required=True, **options) as server:
        untrusted = send(server, email__url=login_url(server, password, scheme))
        assert "certificate is not trusted" in untrusted.error and not server.logins
        wrong = send(server, email__url=login_url(server, "mistyped", scheme), notify__ca_file=tls[1])
        assert wrong[:2] == ("refused", "The mail server answered 535 to the login")
        anonymous = send(server, email__url=f"{scheme}://127.0.0.1:{server.port}", notify__ca_file=tls[1])
        assert anonymous.outcome == "refused" and "530" in anonymous.error
        assert send(server, email__url=login_url(server, password, scheme), notify__ca_file=tls[1]).outcome == "sent"
    assert len(server.to("user1")) == 1


def test_a_password_is_sent_in_the_clear_only_on_request(send):
    with MailServer(("gpus@example.org", PASSWORD), auth_require_tls=False) as server:
        assert "no STARTTLS" in send(server, email__url=login_url(server, PASSWORD)).error
        assert "no STARTTLS" in send(server, email__starttls="always").error
        assert not server.logins and not server.mails
        server.replies["user1@example.org"] = f"550 Not with {PASSWORD}"
        error = send(server, email__url=login_url(server, PASSWORD), email__starttls="never").error
        assert server.logins and error.endswith("(Not with <secret>)")


def test_a_closing_server_is_an_outage_and_a_hang_up_after_the_mail_is_no_answer(send):
    with MailServer() as server:
        server.replies["user1@example.org"] = "421 Shutting down"
        assert send(server).outcome == "failed"
        server.replies, server.hangs_up = {}, True
        assert send(server).outcome == "unanswered"


def test_users_text_stays_text(send):
    text = "é\r\nBcc: x@example.org\r\n.\r\n=?utf-8?q?=0D=0AX-Forged:_1?= <img src=x> `<b>` \udcff" + "a" * 2000
    section = MessageSection(text, [text], text, [text], link='https://gpus.example/"><img>')
    with MailServer() as server:
        note = NOTE._replace(title=text, sections=[section], footer=text)
        assert send(server, note, email__from="GPUs, Müller lab <gpus@example.org>").outcome == "sent"
    (mail,) = server.to("user1")
    assert not mail["Bcc"] and not mail["X-Forged"] and not mail.defects
    assert mail["Subject"].startswith(r"[gpuwatch] é\r\nBcc: x@example.org") and mail["Subject"].isprintable()
    assert mail["From"].addresses[0].display_name == "GPUs, Müller lab"
    assert "<img" not in mail.html and "<b>" not in mail.html and "<img src=x>" in mail.text
    assert mail.raw.isascii() and max(map(len, mail.raw.splitlines())) < 998


def test_only_a_plain_user_name_gets_an_address():
    address_of = EmailSettings(domain="example.org").address_of
    assert address_of("a.b-c") == address_of("a.b-c@EXAMPLE.org") == "a.b-c@example.org"
    unusable = ["root", "1001", "", "a@other.org", "a%other.org", "a,b", "a b", "a\n", "-f", "a..b", "é", "a" * 65]
    assert not any(map(address_of, unusable))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("URL", f"smtp://user:{PASSWORD}@host", "GPUWATCH_EMAIL_URL: email.url must be like"),
        ("URL", "https://host", "email.url must be like"),
        ("FROM", "", "email.from is needed"),
        ("FROM", "a@b.org, c@d.org", "email.from must be an address"),
        ("DOMAIN", "", "email.domain or email.addresses is needed"),
        ("DOMAIN", "@example.org", "email.domain must be"),
        ("MAX_PER_DAY", "0", "email.max_per_day must be"),
    ],
)
def test_a_bad_setting_is_named_without_the_password(name, value, message):
    with pytest.raises(UserError, match=message) as raised:
        load_settings(environ=MailServer().variables | {f"GPUWATCH_EMAIL_{name}": value})
    assert "s3cret" not in str(raised.value)


def test_variables_replace_the_skipped_users_and_the_url_is_never_shown():
    server = MailServer()
    variables = server.variables | {"GPUWATCH_EMAIL_URL": login_url(server, PASSWORD)}
    for value, skipped in [("ci, slurm", ("ci", "slurm")), ("", ())]:
        settings = load_settings(environ=variables | {"GPUWATCH_EMAIL_SKIP_USERS": value})
        assert settings.email.skip_users == skipped
    assert "s3cret" not in settings_as_toml(settings) + repr(settings)


def test_notify_test_says_where_the_mail_went():
    with MailServer() as server:
        result = CliRunner(env=server.variables).invoke(notify.command, ["test", "--user", "user1"])
        assert (result.exit_code, result.output) == (0, "email: sent to user1@example.org\n")
        result = CliRunner(env=server.variables).invoke(notify.command, ["test", "--user", "root"])
        assert result.exit_code == 1 and "skip_users" in result.output
    assert "Nothing is wrong" in server.to("user1")[0].text
