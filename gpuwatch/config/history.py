"""Settings for stored history."""

from typing import Annotated, Literal

from gpuwatch.config.daemon import check_url
from gpuwatch.config.values import Duration, Secret, Section, Size, about

_DAY_SECONDS = 86400
_MIN_SIZE_BYTES = 1 << 20


class HistorySettings(Section, frozen=True, kw_only=True):
    """How much history is kept, and where."""

    retention: Annotated[Duration, about("How long charts, past alerts and post-mortems are kept.")] = Duration(
        30 * _DAY_SECONDS
    )
    usage_retention: Annotated[Duration, about("How long daily usage and each job's summary are kept.")] = Duration(
        400 * _DAY_SECONDS
    )
    max_size: Annotated[
        Size | None,
        about(
            "The cap on history.db, which drops its finest detail first."
            " The default is 250 MB, plus 20 MB for each further node."
        ),
    ] = None
    weekly_digest: Annotated[
        Literal["off", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"],
        about("The day on which the past week's usage is sent, at 09:00 local time: off, or monday to sunday."),
    ] = "off"
    prometheus: Annotated[str | None, about("For a hub: draw charts from this PromQL server, and keep no samples.")] = (
        None
    )
    prometheus_token: Annotated[Secret | None, about("A bearer token for that server.")] = None
    prometheus_ca: Annotated[str | None, about("A PEM file with the private CA that signed its certificate.")] = None
    prometheus_tenant: Annotated[
        str | None, about("The tenant on Mimir or Thanos, sent as X-Scope-OrgID and THANOS-TENANT.")
    ] = None

    def __post_init__(self) -> None:
        check_url("prometheus", self.prometheus)
        if self.retention < 3600:
            raise ValueError("retention must be at least 1h")
        if self.usage_retention < _DAY_SECONDS:
            raise ValueError("usage_retention must be at least 1d")
        if self.max_size is not None and self.max_size < _MIN_SIZE_BYTES:
            raise ValueError("max_size must be at least 1 MiB")
        tenant = self.prometheus_tenant or ""
        if not (tenant.isascii() and tenant.isprintable()):
            raise ValueError("prometheus_tenant must be printable ASCII")
