"""What load balancers, supervisors and Prometheus ask."""

from gpuwatch.server.metrics.exposition import CONTENT_TYPE, Exposition
from gpuwatch.server.routing import Download, Routes
from gpuwatch.server.status import DaemonStatus

routes = Routes()
_TEXT = "text/plain; charset=utf-8"


@routes.get("/healthz", access="public", media_types=(_TEXT,))
def get_health() -> Download:
    """200 while the process is alive."""
    return Download(b"ok\n", _TEXT)


@routes.get("/readyz", access="public", media_types=(_TEXT,))
def get_readiness(status: DaemonStatus) -> Download:
    """200 while the data is fresh; otherwise 503, with the reason."""
    reason = status.not_ready()
    return Download(f"{reason or 'ok'}\n".encode(), _TEXT, status=503 if reason else 200)


@routes.get("/metrics", media_types=(CONTENT_TYPE,))
def get_metrics(metrics: Exposition) -> Download:
    """Metrics in Prometheus's text format."""
    return Download(metrics.scrape(), CONTENT_TYPE)
