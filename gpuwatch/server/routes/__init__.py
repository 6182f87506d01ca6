"""The JSON API that an agent and a hub share, one module for each subject."""

from gpuwatch.server.routes import (
    alerts,
    cards,
    check,
    ended_jobs,
    explain,
    history,
    jobs,
    maintenance,
    nodes,
    notifications,
    postmortems,
    probes,
    search,
    session,
    silences,
    usage,
)

_MODULES = (
    alerts,
    cards,
    check,
    ended_jobs,
    explain,
    history,
    jobs,
    maintenance,
    nodes,
    notifications,
    postmortems,
    probes,
    search,
    session,
    silences,
    usage,
)
SHARED_ROUTES = [route for module in _MODULES for route in module.routes]
