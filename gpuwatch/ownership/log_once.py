"""Logs each piece of bad input once, however many samples show it."""

import logging
from functools import lru_cache

from gpuwatch.text import printable, shortened

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    log.warning("%s", printable(shortened(message, 400)))
