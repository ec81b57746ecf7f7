"""Which failures of a remote read are tried again, and for how long."""

import logging
import random
import re
import time
from collections.abc import Callable
from typing import TypeVar

from gkd_offline.cache.storage import Damaged, Missing
from gkd_offline.errors import GkdError

log = logging.getLogger(__name__)
R = TypeVar("R")

PATIENCE = 180.0
"""Seconds that a read is tried for. That outlasts a server's restart."""
FIRST_PATIENCE = 8.0
"""The same until the server has answered once, so that a mistyped host is told quickly."""
WRONG_ANSWERS = 6
"""Wrong bytes may be the wire's fault. After this many answers they are the file's."""
FIRST_PAUSE, LONGEST_PAUSE, QUIET_SECONDS = 0.04, 10.0, 15.0
_TRY_LATER = {408, 425, 429}


class Retrying:
    def __init__(self, label: str) -> None:
        self._label, self._answered = label, False

    def __call__(self, name: str, read: Callable[[], R]) -> R:
        """`read()`, until it succeeds. Raises `Damaged` only if the server's own answers show damage."""
        started, pause, wrong, warned = time.monotonic(), FIRST_PAUSE, 0, False
        while True:
            try:
                result = read()
                self._answered = True
                return result
            except GkdError:
                raise
            except Exception as error:  # Each file system raises its own client's errors.
                if damage := _damage(name, error):
                    if (wrong := wrong + 1) == WRONG_ANSWERS:
                        raise damage from None
                else:
                    waited, problem = time.monotonic() - started, f"Cannot read {self._label}/{name}: {_reason(error)}."
                    if _is_refusal(error):
                        raise GkdError(f"{problem} Check the URL, and that its credentials are valid.") from None
                    if waited > (PATIENCE if self._answered else FIRST_PATIENCE):
                        cure = "Check the server and the network, and repeat the command."
                        raise GkdError(f"{problem} It was tried for {waited:.0f} s. {cure}") from None
                    if waited > QUIET_SECONDS and not warned:
                        warned = True
                        log.warning("%s Still trying.", problem)
            # Workers that failed together must not return together. The caller's random stream is left alone.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_PAUSE)


def _status(error: Exception) -> int:
    return getattr(error, "status", None) or 0


def _damage(name: str, error: Exception) -> Damaged | None:
    if isinstance(error, FileNotFoundError):
        return Missing(name)
    if _status(error) == 416 or "range is not satisfiable" in str(error):  # The second is how S3 says it.
        return Damaged(f"{name} is cut short")
    return error if isinstance(error, Damaged) else None


def _is_refusal(error: Exception) -> bool:
    # aiohttp gives a garbled response the status 400 too.
    status = _status(error)
    return isinstance(error, PermissionError) or (400 < status < 500 and status not in _TRY_LATER)


def _reason(error: Exception) -> str:
    """Clients quote the URL, or the one that it redirects to, with their secrets."""
    if _status(error):
        return f"the server answers HTTP {_status(error)}"
    text = re.sub(r"\S*(://|[?@])\S*", "...", str(error))
    return f"{type(error).__name__} {text}".rstrip(" .")
