"""What a user asks of the node's agent for themselves, and how `run --notify` does without one."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from gpuwatch.cli.client import Unreachable, answer_within, connect
from gpuwatch.collect.accounts import user_name
from gpuwatch.collect.proofs import own_proof
from gpuwatch.config.load import load_settings
from gpuwatch.config.values import UNREADABLE
from gpuwatch.errors import UserError
from gpuwatch.model.notice import MAX_RUN_LINE_CHARS, MAX_RUN_LINES, RequestReceipt
from gpuwatch.text import printable, shortened

# A script is waiting for the exit status, so a stuck agent or mail server holds it up for no longer than this.
_MAX_NOTIFY_SECONDS = 5


def ask_agent(path: str, body: Mapping[str, object], config: Path | None) -> RequestReceipt:
    """Raises UserError."""
    try:
        with own_proof(load_settings(config, need_secrets=False)) as proof:
            agent = connect(None, config=config, roles=["agent"])
            return agent.decode(agent.post(path, {**body, "proof": proof}), RequestReceipt)
    except Unreachable:
        raise Unreachable("no agent answers on this node") from None
    except OSError as error:
        raise UserError(f"cannot write to leases.dir, to show the agent who you are: {error.strerror}") from None


def notify_of_run(ending: str, lines: list[str], failed: bool, config: Path | None, say: Callable[[str], None]) -> None:
    """Never raises, since the command's exit status must get through whatever happens here."""
    ending, *lines = (shortened(printable(line), MAX_RUN_LINE_CHARS) for line in [ending, *lines[:MAX_RUN_LINES]])

    def notify() -> str:
        try:
            return _notify(ending, lines, failed, config)
        except Exception as error:
            return f"nothing was sent: {error if isinstance(error, UserError) else type(error).__name__}"

    result = None
    with suppress(RuntimeError):  # the job may have used up the user's threads
        result = answer_within(_MAX_NOTIFY_SECONDS, notify)
    say(f"--notify: {result or f'gave up after {_MAX_NOTIFY_SECONDS} s without an answer'}")


def _notify(ending: str, lines: list[str], failed: bool, config: Path | None) -> str:
    try:
        receipt = ask_agent("/api/v1/own/notice", {"ending": ending, "lines": lines, "failed": failed}, config)
        if receipt.receiver or receipt.passed_to_hub:
            return f"the agent will send it by {receipt.receiver}" if receipt.receiver else "passed on to the hub"
        problem = f"the agent has no receiver that reaches {receipt.user}"
    except UserError as error:
        problem = str(error).rstrip(".")
    sent = _send_directly(ending, lines, failed, config)
    return sent or f"nothing was sent: {problem}, and you have no email.url, slack.webhook or webhook.url of your own"


def _send_directly(ending: str, lines: list[str], failed: bool, config: Path | None) -> str | None:
    """Uses the first receiver of the user's own settings that can reach them."""
    from gpuwatch.notify.notices import notice_notification, run_notice
    from gpuwatch.notify.receivers.registry import receivers_of

    settings, user = load_settings(config, need_secrets=False), user_name(os.geteuid())
    urls = {"email": settings.email.url if settings.email.address_of(user) else None}
    urls |= {"slack": settings.slack.webhook, "webhook": settings.webhook.url}
    name = next((name for name, url in urls.items() if url and not url.reveal().startswith(UNREADABLE)), None)
    if not name:
        return None
    if settings.notify.preview:
        return f"preview mode is on, so nothing was sent by {name}"
    notice = run_notice("", settings.agent.node_name, ending, lines, failed)
    notification = notice_notification(notice, None, time.time())._replace(recipient=user)
    if name != "email":
        notification = notification._replace(title=f"{user}: {notice.title}")
    result = receivers_of(settings)[name].send(notification)
    return result.error or f"sent by {name}"
