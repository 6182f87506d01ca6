"""The JSON API that an agent and a hub share, one module for each subject."""

from gpuwatch.server.routes import (
    alerts,
    explain,
    history,
    jobs,
    nodes,
    notifications,
    postmortems,
    probes,
    session,
    silences,
    usage,
)

_MODULES = (alerts, explain, history, jobs, nodes, notifications, postmortems, probes, session, silences, usage)
SHARED_ROUTES = [route for module in _MODULES for route in module.routes]
