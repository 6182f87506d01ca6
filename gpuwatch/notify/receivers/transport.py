"""POSTs JSON, through the site's proxy if there is one, and says what became of it without ever naming the URL."""

import time
from email.utils import parsedate_to_datetime

import urllib3
from urllib3 import exceptions

from gpuwatch import __version__
from gpuwatch.config.alerting import NotifySettings
from gpuwatch.config.values import Secret
from gpuwatch.connections import cause_of, open_pool, proxy_for
from gpuwatch.notify.receivers.base import CA_SETTING, MAY_HAVE_ARRIVED, SendResult, answer_timeout, tls_context
from gpuwatch.text import without_credentials

# A longer Retry-After is more likely a mistake than a wish.
_MAX_RETRY_AFTER_SECONDS = 3600
_BAD_MESSAGE = (400, 413, 422)
_TRY_AGAIN = (408, 425, 429)
_GATEWAY_GAVE_UP = (502, 504)


class Transport:
    def __init__(self, label: str, url: str, token: Secret | None, settings: NotifySettings) -> None:
        self._label, self._settings = label, settings
        self._url, credentials = without_credentials(url)
        self._headers = {"Content-Type": "application/json", "User-Agent": f"gpuwatch/{__version__}"}
        if token:
            self._headers["Authorization"] = f"Bearer {token.reveal()}"
        elif credentials:
            self._headers |= urllib3.make_headers(basic_auth=credentials)

    def post(self, body: bytes) -> SendResult:
        """Messages are rare, so each gets a connection of its own: none goes stale, and a renewed CA file is read."""
        proxy = proxy_for(self._url)
        uses_tls = any(url.lower().startswith("https:") for url in (self._url, proxy or ""))
        try:
            tls = tls_context(self._settings) if uses_tls else None
        except OSError as error:
            return SendResult("failed", f"{CA_SETTING} cannot be used: {cause_of(error, CA_SETTING)}")
        timeout = float(self._settings.timeout)
        read_timeout = answer_timeout(self._settings)
        started = time.monotonic()
        try:
            with open_pool(proxy, tls, urllib3.Timeout(connect=timeout, read=read_timeout)) as pool:
                response = pool.request(
                    "POST", self._url, body=body, headers=self._headers, redirect=False, preload_content=False
                )
                try:
                    return self._judge(response, was_slow=time.monotonic() - started > timeout)
                finally:
                    response.close()
        except (exceptions.HTTPError, OSError, ValueError) as error:
            waited = time.monotonic() - started
            # urllib3 also reports a TLS handshake's timeout as a read's. That one comes sooner, with nothing sent.
            timed_out = isinstance(error, exceptions.ReadTimeoutError) and waited >= read_timeout
            hung_up_late = isinstance(error, exceptions.ProtocolError) and waited > timeout
            if timed_out or hung_up_late:
                return SendResult("unanswered", f"{self._label} gave no answer in {waited:.0f} s, {MAY_HAVE_ARRIVED}")
            through = " through the proxy" if proxy else ""
            return SendResult("failed", f"{self._label} could not be reached{through}: {cause_of(error, CA_SETTING)}")

    def _judge(self, response: urllib3.BaseHTTPResponse, was_slow: bool) -> SendResult:
        status = response.status
        if 200 <= status < 300:
            return SendResult("sent")
        error = f"{self._label} answered {status}{self._reason(response)}"
        if status in _GATEWAY_GAVE_UP and was_slow:
            return SendResult("unanswered", f"{error}, {MAY_HAVE_ARRIVED}")
        if status >= 500 or status in _TRY_AGAIN:
            return SendResult("failed", error, retry_after(response.headers.get("Retry-After"), time.time()))
        return SendResult("rejected" if status in _BAD_MESSAGE else "refused", error)

    def _reason(self, response: urllib3.BaseHTTPResponse) -> str:
        """A bare code such as Slack's `channel_not_found`. Any other body might quote the URL."""
        try:
            code = response.read1(64).decode("ascii").strip()
        except (exceptions.HTTPError, OSError, ValueError):
            return ""
        is_code = code.replace("_", "").isalpha() and code.islower()
        return f" ({code})" if is_code and code not in self._url + str(self._headers) else ""


def retry_after(header: str | None, now: float) -> float | None:
    """The header holds seconds or a date."""
    try:
        seconds = float(header or "")
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header or "").timestamp() - now
        except (ValueError, OverflowError):
            return None
    return min(seconds, _MAX_RETRY_AFTER_SECONDS) if seconds >= 0 else None
