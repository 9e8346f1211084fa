"""Warnings that are given once in a process, however many clients meet their cause."""

import functools
import logging

log = logging.getLogger(__name__)


@functools.cache
def warn_once(text: str) -> None:
    log.warning("%s", text)
