"""The base of the receivers that are sent JSON over HTTP."""

from typing import ClassVar

from gpuwatch.alerts.messages import to_json
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.notify.receivers.base import Receiver, SendResult


class HttpReceiver(Receiver):
    label: ClassVar[str]  # its name at the start of a sentence

    def __init__(self, name: str, url: Secret | None, settings: Settings, token: Secret | None = None) -> None:
        super().__init__(name, url and (url, token), settings)
        self._url, self._token = url, token

    def post(self, body: object) -> SendResult:
        # urllib3 costs memory that most agents need not spend.
        from gpuwatch.notify.receivers.transport import Transport

        url = self._url.reveal() if self._url else ""
        return Transport(self.label, url, self._token, self.settings.notify).post(to_json(body))
