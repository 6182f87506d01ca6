"""What the daemons' outgoing requests share: the site's proxy, and why a request failed.

urllib3 costs memory that a lone agent need not spend, so import this, and whatever imports it, on first use.
"""

import logging
import os
import socket
import ssl
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

import urllib3

from gpuwatch.text import without_credentials

# urllib3 logs URLs, even in some warnings.
logging.getLogger("urllib3").setLevel(logging.CRITICAL)


def open_pool(proxy: str | None, tls: ssl.SSLContext | None, timeout: urllib3.Timeout | float) -> urllib3.PoolManager:
    """Raises ValueError if `proxy` is not the address of an HTTP proxy."""
    if not proxy:
        return urllib3.PoolManager(timeout=timeout, retries=False, ssl_context=tls)
    proxy, credentials = without_credentials(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=credentials or None)
    return urllib3.ProxyManager(
        proxy, proxy_headers=headers, proxy_ssl_context=tls, timeout=timeout, retries=False, ssl_context=tls
    )


def proxy_for(url: str) -> str | None:
    """Reads the variables as curl does: lower case first, and NO_PROXY with domains, ports, addresses and networks."""
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if any(_exempts(entry, host, port) for entry in _variable("no_proxy").lower().replace(",", " ").split()):
        return None
    return _variable(f"{parts.scheme}_proxy") or _variable("all_proxy") or None


def _variable(name: str) -> str:
    return os.environ.get(name, os.environ.get(name.upper(), "")).strip()


def _exempts(entry: str, host: str, port: int) -> bool:
    if entry.count(":") == 1 or "]:" in entry:
        entry = entry.removesuffix(f":{port}")
    try:
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.lstrip("*").strip(".")
        return entry == "*" or host == domain or host.endswith(f".{domain}")


def cause_of(error: BaseException, ca_setting: str) -> str:
    """Says why a request failed. urllib3's own messages are not used, since they hold the URL, which may be secret."""
    chain: list[BaseException] = []
    link: object = error
    while isinstance(link, BaseException) and link not in chain:
        chain.append(link)
        wrapped = (argument for argument in link.args if isinstance(argument, BaseException))
        link = link.__cause__ or next(wrapped, link.__context__)
    for cause in reversed(chain):
        if isinstance(cause, ssl.SSLCertVerificationError):
            problem = "is for another host" if "mismatch" in cause.verify_message else "is not trusted"
            return f"its certificate {problem}; for a private CA, set {ca_setting}"
        if isinstance(cause, ssl.SSLError):
            return f"TLS failed ({cause.reason})"
        if isinstance(cause, socket.gaierror):
            return "the host name is unknown"
        if isinstance(cause, TimeoutError):
            return "no answer in time"
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno).lower()
        if str(cause).startswith("Tunnel connection failed: "):
            return f"the proxy answered {str(cause).split()[3]}"
    return "the connection was closed" if isinstance(chain[-1], ConnectionError) else type(chain[-1]).__name__
