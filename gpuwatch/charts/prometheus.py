"""Asks a PromQL server for ranges: Prometheus, VictoriaMetrics, Thanos or Mimir."""

import json
import math
import re
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import msgspec
import urllib3

from gpuwatch.charts.grid import Grid, Unavailable
from gpuwatch.config.history import HistorySettings
from gpuwatch.connections import cause_of
from gpuwatch.model.charts import Column
from gpuwatch.text import printable, shortened, without_credentials

_TIMEOUT = urllib3.Timeout(connect=3, read=15)
_MAX_ANSWER_BYTES = 32 << 20
# A server that hangs must not take all the threads that live pages are served from.
_MAX_CONCURRENT_QUERIES = 3
_MAX_QUEUE_SECONDS = 2
_PART_LABEL = "gpuwatch_part"
_CA_SETTING = "history.prometheus_ca"


class RangeSeries(NamedTuple):
    labels: dict[str, str]
    column: Column


class _Result(msgspec.Struct):
    metric: dict[str, str]
    values: msgspec.Raw  # decoded one series at a time, which keeps a large answer small in memory


class _Data(msgspec.Struct):
    result: list[_Result]


class _Answer(msgspec.Struct):
    data: _Data | None = None
    error: str = ""


def equal_to(label: str, value: str) -> str:
    """JSON's escapes are all valid in a PromQL string."""
    return f"{label}={json.dumps(value, ensure_ascii=False)}"


def one_of(label: str, values: Iterable[str]) -> str:
    pattern = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", value) for value in sorted(values))
    return f"{label}=~{json.dumps(pattern, ensure_ascii=False)}"


class Prometheus:
    def __init__(self, settings: HistorySettings) -> None:
        address, credentials = without_credentials(settings.prometheus or "")
        url = urlsplit(address)
        path = url.path.rstrip("/").removesuffix("/api/v1") + "/api/v1/query_range"
        self._url = url._replace(path=path, fragment="").geturl()
        self._ca_file = settings.prometheus_ca
        self._headers = {"Accept-Encoding": "identity"}
        if credentials:
            self._headers |= urllib3.make_headers(basic_auth=credentials)
        elif settings.prometheus_token:
            self._headers["Authorization"] = f"Bearer {settings.prometheus_token.reveal()}"
        if settings.prometheus_tenant:
            self._headers |= dict.fromkeys(("X-Scope-OrgID", "THANOS-TENANT"), settings.prometheus_tenant)
        self._pool = urllib3.PoolManager(
            ca_certs=settings.prometheus_ca, timeout=_TIMEOUT, retries=False, maxsize=_MAX_CONCURRENT_QUERIES
        )
        self._slots = threading.BoundedSemaphore(_MAX_CONCURRENT_QUERIES)

    def ranges(self, queries: Mapping[str, str], grid: Grid) -> dict[str, list[RangeSeries]]:
        """Several queries in one request. Each is evaluated at the end of every step, and so looks back over it."""
        query = " or ".join(
            f'label_replace({query}, "{_PART_LABEL}", "{name}", "", "")' for name, query in queries.items()
        )
        fields = {"query": query, "start": grid.start + grid.step, "end": grid.end, "step": grid.step}
        found: dict[str, list[RangeSeries]] = {name: [] for name in queries}
        try:
            for result in self._query({key: str(value) for key, value in fields.items()}):
                column = grid.column()
                for moment, text in msgspec.json.decode(result.values, type=list[tuple[float, str]]):
                    step, value = round((moment - grid.start) / grid.step) - 1, float(text)
                    if 0 <= step < grid.length and math.isfinite(value):
                        column[step] = value
                found[result.metric.pop(_PART_LABEL)].append(RangeSeries(result.metric, column))
        except (ValueError, KeyError):
            raise Unavailable("Prometheus gave an answer that does not fit the query.") from None
        return found

    def _query(self, fields: dict[str, str]) -> list[_Result]:
        self._check_ca_file()
        if not self._slots.acquire(timeout=_MAX_QUEUE_SECONDS):
            raise Unavailable("Prometheus is slow to answer other charts.")
        try:
            status, body = self._post(fields)
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            raise Unavailable(f"Prometheus cannot be reached: {cause_of(error, _CA_SETTING)}.") from None
        finally:
            self._slots.release()
        if len(body) > _MAX_ANSWER_BYTES:
            raise Unavailable("Prometheus has too many series for this range; choose a shorter one.")
        try:
            answer = msgspec.json.decode(body, type=_Answer)
        except msgspec.DecodeError:
            answer = _Answer(error="" if status != 200 else "it is not a PromQL answer")
        if status != 200 or answer.data is None:
            detail = f": {shortened(printable(answer.error), 200)}" if answer.error else ""
            raise Unavailable(f"Prometheus answered {status}{detail}.")
        return answer.data.result

    def _check_ca_file(self) -> None:
        """urllib3 would report a missing one as a failure of the connection."""
        try:
            if self._ca_file:
                Path(self._ca_file).open("rb").close()
        except OSError as error:
            raise Unavailable(f"{_CA_SETTING} cannot be used: {cause_of(error, _CA_SETTING)}.") from None

    def _post(self, fields: dict[str, str]) -> tuple[int, bytes]:
        response = self._pool.request(
            "POST", self._url, fields=fields, headers=self._headers, encode_multipart=False, preload_content=False
        )
        try:
            return response.status, response.read(_MAX_ANSWER_BYTES + 1)
        finally:
            response.close()
            response.release_conn()
