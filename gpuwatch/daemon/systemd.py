"""Tells systemd when a daemon is ready, as the units' `Type=notify` expects."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify_ready() -> None:
    """Until this is called, systemd holds back a reload, whose SIGHUP would end a Python that is still starting."""
    if not (address := os.environ.pop("NOTIFY_SOCKET", None)):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(10)
            sender.sendto(b"READY=1", f"\0{address[1:]}" if address.startswith("@") else address)
    except OSError as error:
        log.warning("cannot tell systemd at %s that the daemon is ready: %s", address, error)
