"""Which certificates a hub may show, to an agent or a command."""

import ssl

from gpuwatch.errors import UserError


def hub_tls(ca_file: str | None) -> ssl.SSLContext:
    """Trusts `agent.hub_ca` alone, or the system's CAs if it is not set."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot use agent.hub_ca, {ca_file}: {cause}") from None
