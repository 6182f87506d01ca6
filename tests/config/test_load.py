import pytest

from gpuwatch.config.load import load_settings, warn_of_misspelt_variables
from gpuwatch.config.render import settings_as_toml
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from tests.support.system import run_gpuwatch


@pytest.fixture
def load(tmp_path):
    def load(text="", flags=None, **environ):
        (tmp_path / "config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(tmp_path / "config.toml", flags, environ)

    return load


def test_a_flag_beats_its_variable_which_beats_the_file(load):
    file = '[agent]\ninterval = "5s"'
    assert load(file).agent.interval == 5
    assert load(file, GPUWATCH_INTERVAL="7").agent.interval == 7
    assert load(file, {"agent.interval": "9"}, GPUWATCH_INTERVAL="7").agent.interval == 9
    assert load(file, {"agent.interval": None}, GPUWATCH_INTERVAL="").agent.interval == 5


def test_every_sort_of_setting_has_a_variable(load):
    settings = load(
        GPUWATCH_SERVER_ALLOW_ANONYMOUS="true", GPUWATCH_SERVER_ADMINS="user1, user2", GPUWATCH_HUB_MAX_NODES="7"
    )
    assert (settings.server.allow_anonymous, settings.server.admins) == (True, ("user1", "user2"))
    assert settings.hub.max_nodes == 7


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, newline):
    text = '# café\n[agent]\nnode = "nœud"\n'.replace("\n", newline)
    assert load(text.encode(encoding)).agent.node == "nœud"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[agent]\nintervall = 2", "unknown setting 'agent.intervall'; did you mean agent.interval?"),
        ("[agnet]\ninterval = 2", "unknown setting 'agnet'; did you mean agent?"),
        ("interval = 2", "did you mean agent.interval?"),
        ('[agent]\ndata-dir = "x"', "did you mean server.data_dir?"),
        ('[[notify.routes]]\nkindz = ["x"]', "unknown setting 'notify.routes.kindz'"),
        ("[agent]\ninterval = 30m", "line 2"),
        ('[agent]\ninterval = "often"', "agent.interval: 'often' is not a duration"),
        ('[agent]\ninterval = "1h"', "agent.interval must be from 0.1s to 5m"),
        ('[agent]\nlisten = "9480"', "agent.listen: '9480' is not an address"),
        ('[hub]\nmax_nodes = "many"', "hub.max_nodes must be a whole number"),
        ("agent = 3", "agent must be a set of named fields"),
        ('[server]\nuser_header = "X-User"', "needs trusted_proxies"),
        ('[server]\nuser_header = "X-User"\ntrusted_proxies = ["127.0.0.1"]', "needs proxy_secret"),
        ('[server]\ntoken = "same"\nread_token = "same"', "must differ"),
        ('[server]\ntoken_file = "absent"', "server.token_file: cannot read absent: No such file"),
        ('[server]\ntoken = "пароль"', "server.token must be ASCII"),
        ("[hub]\nmax_clock_skew = 0", "hub.max_clock_skew must be at least 1s"),
        ("[agent]\ninterval =\u00a02", "invisible character (U+00A0)"),
        (b"# caf\xe9\n", "line 1 is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, text, message):
    with pytest.raises(UserError) as caught:
        load(text)
    assert message in str(caught.value)
    assert "config.toml" in str(caught.value)


def test_a_mistake_in_a_variable_names_the_variable(load):
    with pytest.raises(UserError, match=r"^GPUWATCH_INTERVAL: agent\.interval"):
        load(GPUWATCH_INTERVAL="often")


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("GPUWATCH_SERVER_READ_TOKEN", "GPUWATCH_READ_TOKEN"),
        ("GPUWATCH_READTOKEN_FILE", "GPUWATCH_READ_TOKEN_FILE"),
        ("GPUWATCH_SLACK_WEBHOOK_URL", "GPUWATCH_SLACK_WEBHOOK"),
        ("GPUWATCH_READ_TOKEN", None),
        ("GPUWATCH_LEASE", None),
        ("GPUWATCH_HUB_PORT", None),
        ("GPUWATCH_ADMINS_OWN_SCRIPT", None),
    ],
)
def test_a_misspelt_variable_is_pointed_out(caplog, variable, meant):
    warn_of_misspelt_variables({variable: "s3cret"})
    assert caplog.messages == [f"{variable} is not a setting, and is ignored; did you mean {meant}?"] * bool(meant)


def test_secrets_come_from_files_beside_the_config_or_named_in_a_variable(load, tmp_path):
    (tmp_path / "one").write_text("first\r\n")
    (tmp_path / "two").write_text("second\n")
    file = '[server]\ntoken_file = "one"'
    assert load(file).server.token.reveal() == "first"
    assert load(file, GPUWATCH_TOKEN_FILE=str(tmp_path / "two")).server.token.reveal() == "second"
    assert load(file, GPUWATCH_TOKEN="third").server.token.reveal() == "third"
    with pytest.raises(UserError, match="both GPUWATCH_TOKEN and GPUWATCH_TOKEN_FILE"):
        load(GPUWATCH_TOKEN="third", GPUWATCH_TOKEN_FILE="two")


def test_an_empty_token_file_does_not_leave_the_server_open(load, tmp_path):
    (tmp_path / "empty").write_text("\n")
    with pytest.raises(UserError, match="not empty"):
        load('[server]\nread_token_file = "empty"')


def test_a_user_who_cannot_read_the_secrets_still_gets_the_other_settings(tmp_path):
    (tmp_path / "config.toml").write_text('[slack]\nwebhook_file = "closed"\n[agent]\nnode = "node-07"')
    assert load_settings(tmp_path / "config.toml", need_secrets=False).agent.node == "node-07"


def test_the_printed_settings_load_as_the_same(load):
    settings = load('[agent]\nnode = "a \\"b\\""\nspool_size = "1.5G"\n[slack]\nmembers = { "user.1" = "U012AB3CD" }')
    assert load(settings_as_toml(settings, explained=True)) == settings
    assert load(settings_as_toml(Settings())) == Settings()


def test_the_config_command_prints_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUWATCH_SLACK_WEBHOOK", "https://slack.invalid/s3cret")
    monkeypatch.setenv("GPUWATCH_TOKEN", "s3cret-token")
    monkeypatch.setenv("GPUWATCH_PROMETHEUS", "https://me:s3cret@prometheus.invalid")
    done = run_gpuwatch("config")
    assert done.returncode == 0, done.stderr
    assert "# webhook is set, and secret" in done.stdout
    assert "s3cret" not in done.stdout


def test_the_config_command_exits_2_with_one_line(tmp_path):
    done = run_gpuwatch("config", tmp_path / "absent.toml")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"gpuwatch: cannot read the config file {tmp_path}/absent.toml: No such file or directory\n"
