"""Path patterns such as `gtFine/{split}/{name}_label.png`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from gkd_offline.data.discovery import EXTENSIONS, normalised

MASK_SUFFIX = r"[_.-](?:masks?|labels?|lab|l|m|gt|seg|segmentation|labelids|labeltrainids)"
_PICTURE_SUFFIX = "|".join(map(re.escape, EXTENSIONS))
_TOKEN = re.compile(r"(\{[^{}]*\}|\*\*/|\.\*$|\*)")
_WILDCARDS = {"**/": "(?:.+/)?", ".*": r"\.[^./]+", "*": "[^/]*"}
_FIELDS = {"{name}": ".+", "{part}": "[^/]+", "{split}": "[^/]+"}
MAX_WILDCARDS = 8


def check_pattern(text: str) -> str:
    """A pattern as it was typed, with forward slashes."""
    text = text.strip().replace("\\", "/").removeprefix("./")
    tokens = _TOKEN.findall(text)
    if unknown := [token for token in tokens if token not in (*_WILDCARDS, *_FIELDS, "{suffix}")]:
        raise ValueError(f"{unknown[0]} is not one of {', '.join(_FIELDS)} and {{suffix}}")
    if len(tokens) > MAX_WILDCARDS:
        raise ValueError(f"a pattern may hold {MAX_WILDCARDS} fields and wildcards at most")
    return text


@dataclass(frozen=True)
class Pattern:
    text: str
    split: str | None = None
    """What {split} stands for. Without it, any split matches."""

    @cached_property
    def _pieces(self) -> list[str]:
        """Literal text and tokens by turns."""
        pieces = [""]
        for index, piece in enumerate(_TOKEN.split(self.text)):
            if index % 2 == 0:
                pieces[-1] += piece
            elif piece == "{split}" and self.split is not None:
                pieces[-1] += self.split
            else:
                pieces += [piece, ""]
        return pieces

    @property
    def folder(self) -> str:
        """The folder that holds every match: empty, or ending in a slash."""
        return self._pieces[0][: self._pieces[0].rfind("/") + 1]

    @property
    def exactness(self) -> int:
        """Of two patterns that match a file, the one that spells out more of it is meant."""
        return sum(map(len, self._pieces[::2]))

    @cached_property
    def _expressions(self) -> list[re.Pattern[str]]:
        suffixes = ("", f"(?:{MASK_SUFFIX}|{_PICTURE_SUFFIX})") if "{suffix}" in self.text else ("",)
        return [re.compile("".join(self._translated(suffix)), re.I | re.S) for suffix in suffixes]

    def _translated(self, suffix: str) -> Iterator[str]:
        for index, piece in enumerate(self._pieces):
            if index % 2 == 0:
                yield re.escape(normalised(piece))
            elif piece not in _FIELDS:
                yield _WILDCARDS.get(piece, suffix)
            elif piece in self._pieces[1:index:2]:
                yield f"(?P={piece[1:-1]})"
            else:
                yield f"(?P<{piece[1:-1]}>{_FIELDS[piece]})"

    def matches(self, path: str) -> list[dict[str, str]]:
        """The fields of each way in which a path matches: `a_mask` may be a name, or `a` and a suffix."""
        path = normalised(path)
        return [match.groupdict() for expression in self._expressions if (match := expression.fullmatch(path))]
