"""A user's own loss, head or student: a class, an instance, `FILE.py:Class` or `module:Class`.

Only what a user names in a call is ever imported. Stored runs and models hold a class's name, never its place.
"""

import ast
import copy
import importlib.util
import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gkd_offline.digests import digest, digest_of
from gkd_offline.errors import GkdError, suggestion

Part = str | Callable[..., Any]
"""A built-in part's name, or a user's own."""
_REFERENCE = re.compile(r"(.+\.py|[\w.]+):\w+")


def is_own(part: object) -> bool:
    if isinstance(part, str):
        return bool(_REFERENCE.fullmatch(part)) and not Path(part).exists()
    return callable(part)


def name_of(part: Part) -> str:
    """A built-in part's name, or the class's."""
    if isinstance(part, str):
        return part.rpartition(":")[2] if is_own(part) else part
    if isinstance(part, partial):
        return name_of(part.func)
    return getattr(part, "__name__", type(part).__name__)


def identify(part: Part) -> str:
    """A built-in part's name, or a class's with a hash of its code. Comments, layout and place play no part."""
    if not is_own(part):
        return name_of(part)
    if isinstance(part, partial):
        return f"{identify(part.func)} {digest_of([_plain(part.args), _plain(part.keywords)])}"
    with _naming(part):
        code = ast.unparse(ast.parse(_file_of(part).read_bytes())) if isinstance(part, str) else _code_of(part)
    state = {} if isinstance(part, str) or _builds(part) else vars(part)
    attributes = {key: value for key, value in state.items() if key != "training" and not key.startswith("_")}
    return f"{name_of(part)} {digest_of([code, _plain(attributes)])}"


def identify_own(*parts: Part | None) -> dict[str, list[str]]:
    """A run's input for the user's own classes among `parts`, if there are any."""
    own = sorted({identify(part) for part in parts if part is not None and is_own(part)})
    return {"code": own} if own else {}


def find(part: Part, known: Mapping[str, Callable[..., Any]], option: str) -> Callable[..., Any]:
    """What builds a part: an entry of `known`, or the user's own. An instance builds copies of itself."""
    if not isinstance(part, str):
        return part if _builds(part) else lambda *_: copy.deepcopy(part)
    if is_own(part):
        return _import(part)
    if part not in known:
        raise GkdError(f"{option} {part} is not one of {', '.join(known)}, or FILE.py:Class.{suggestion(part, known)}")
    return known[part]


def build(builder: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """`options` are settings of the user's, which the part must take."""
    for option in options:
        if not takes(builder, option):
            raise GkdError(f"--{option.replace('_', '-')} does not apply to {name_of(builder)}.")
    with _naming(builder):
        return builder(*arguments, **options)


def takes(builder: Callable[..., Any], option: str) -> bool:
    return option in inspect.signature(builder).parameters


def among(name: str, code: Iterable[Part], holder: object) -> Part:
    """The class that a stored model needs, from those that the user has handed over."""
    if (found := next((part for part in code if is_own(part) and name_of(part) == name), None)) is None:
        raise GkdError(f"{holder} is built on the class {name}. If you trust its code, add --code FILE.py:{name}.")
    return found


def _builds(part: object) -> bool:
    return inspect.isclass(part) or inspect.isfunction(part) or isinstance(part, partial)


def _plain(value: Any) -> Any:
    """The numbers and texts in a value. Any other object counts by its type alone."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def _code_of(part: Any) -> Any:
    """An object's source, or its bytecode if it was typed at a prompt or in a notebook."""
    owner = part if _builds(part) else type(part)
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(owner))))
    except (OSError, TypeError, SyntaxError):
        members = {"": owner} if inspect.isfunction(owner) else vars(owner)
        return {name: _bytecode(getattr(member, "__code__", member)) for name, member in members.items()}


def _bytecode(value: Any) -> Any:
    if not inspect.iscode(value):
        return _plain(value)
    return [value.co_code.hex(), value.co_names, *map(_bytecode, value.co_consts)]


def _file_of(reference: str) -> Path:
    place = reference.rpartition(":")[0]
    if place.endswith(".py"):
        if not Path(place).is_file():
            raise GkdError(f"{place} does not exist.")
        return Path(place).absolute()
    if (spec := importlib.util.find_spec(place)) is None or spec.origin is None:
        raise GkdError(f"There is no module {place}. For a file, write FILE.py:{name_of(reference)}.")
    return Path(spec.origin)


def _import(reference: str) -> Callable[..., Any]:
    place, _, name = reference.rpartition(":")
    with _naming(reference):
        file = _file_of(reference)
        module = _run_file(file) if place.endswith(".py") else importlib.import_module(place)
    if not callable(found := getattr(module, name, None)):
        raise GkdError(f"{place} has no class {name}.{suggestion(name, vars(module))}")
    return found


def _run_file(file: Path) -> Any:
    source = file.read_bytes()
    name = f"_gkd_own_{digest(bytes(file) + source)}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        sys.path.insert(0, folder := str(file.parent))  # For the files beside it, as when it is run as a script.
        try:  # Not the loader, whose bytecode cache would miss an edit made within the same second.
            exec(compile(source, file, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(folder)
    return sys.modules[name]


@contextmanager
def _naming(part: Part) -> Iterator[None]:
    try:
        yield
    except GkdError:
        raise
    except Exception as error:  # The user's code may raise anything.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if frame.filename in (__file__, ast.__file__) else f" ({frame.filename}, line {frame.lineno})"
        raise GkdError(f"Cannot build {name_of(part)}: {type(error).__name__}: {error}{where}.") from error
