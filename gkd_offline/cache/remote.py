"""A cache behind an fsspec URL."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import quote

from gkd_offline.cache.mirror import Mirror
from gkd_offline.cache.retrying import WRONG_ANSWERS, Retrying
from gkd_offline.cache.storage import PIECE, Check, Damaged, confirm, without_secrets
from gkd_offline.errors import GkdError

SILENCE = 30.0
"""Seconds without a byte after which an HTTP request is given up, and tried again."""
_AS_TYPED = "%/:?=&@+,;!$'()*[]"


class Url:
    """fsspec keeps one file system for each process, so workers open their own."""

    remote = True

    def __init__(self, location: str) -> None:
        self.label = without_secrets(location).rstrip("/")
        root, mark, query = location.partition("?")
        self._root, self._query = root.rstrip("/"), mark + query
        self._retrying, self._mirror = Retrying(self.label), Mirror(self.label)

    def read_all(self, name: str, check: Check | None = None) -> bytes:
        earlier: set[bytes] = set()

        def read() -> bytes:
            data = self._get(name)
            if check is not None:
                confirm(name, check(data))
            elif data not in earlier:  # With no checksum to go by, a second answer must vouch for the first.
                earlier.add(data)
                if self._get(name) != data:
                    raise ConnectionError("two answers differ")
            return data

        return self._retrying(name, read)

    def read(self, name: str, start: int, stop: int, size: int, check: Check) -> bytearray:
        def read() -> bytearray:
            if (kept := self._mirror.read(name, start, stop, size, check)) is not None:
                return kept
            answer = self._get(name, start=start, end=stop)
            is_whole_file = stop - start < len(answer) == size
            data = bytearray(answer[start:stop] if is_whole_file else answer)
            confirm(name, len(data) == stop - start and check(data))
            if is_whole_file:
                self._mirror.keep(name, answer)
            return data

        return self._retrying(name, read)

    def scan(self, name: str, size: int, check: Callable[[Iterator[bytes]], bool]) -> None:
        # Pieces are retried one by one, since a large file might never arrive without a single failure.
        confirm(name, any(check(self._pieces(name, size)) for _ in range(WRONG_ANSWERS)))

    def _pieces(self, name: str, size: int) -> Iterator[bytes]:
        start = 0
        while start < size:
            piece = self._retrying(name, partial(self._piece, name, start, size))
            start += len(piece)
            yield piece

    def _piece(self, name: str, start: int, size: int) -> bytes:
        """The next bytes of a file. The last request reaches past its end, which shows a file that is too long."""
        stop = start + PIECE if start + PIECE < size else size + 1
        answer = self._get(name, start=start, end=stop)
        if len(answer) == size:  # The server ignores ranges.
            return answer[start:]
        if len(answer) != min(stop, size) - start:
            raise Damaged(f"{name} does not have {size} bytes")
        return answer

    def _get(self, name: str, **span: int) -> bytes:
        system, path = self._locate(name)
        return system.cat_file(path, **span)

    def _locate(self, name: str) -> tuple[Any, str]:
        try:
            import fsspec

            scheme, _, rest = self._root.partition("://")
            if scheme not in ("http", "https"):
                return fsspec.url_to_fs(f"{self._root}/{name}{self._query}")
            import aiohttp

            # A slow answer is fine, so only silence is limited. A signed query must reach the server as it was typed.
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=SILENCE, sock_read=SILENCE)
            host, _, path = f"{rest}/{name}{self._query}".partition("/")
            url = f"{scheme}://{host}/{quote(path, _AS_TYPED)}"
            return fsspec.url_to_fs(url, encoded=True, client_kwargs={"timeout": timeout})
        except ImportError as error:
            raise GkdError(f"{self.label} needs the remote extra: pip install '.[remote]' ({error}).") from None
        except ValueError:
            raise GkdError(f"{self.label} is not a URL that fsspec knows. Use s3://, https:// or the like.") from None
