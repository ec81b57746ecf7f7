"""Reading a recipe: its variables, its stages, what it extends, and the overrides given with --set."""

import string
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gkd_offline.errors import GkdError, suggestion
from gkd_offline.files import parse_yaml, read_yaml
from gkd_offline.settings.base import Settings
from gkd_offline.settings.cache import BuildSettings
from gkd_offline.settings.tools import EvalSettings, ExportSettings
from gkd_offline.settings.training import DistillSettings, SegmentSettings


class Kind(NamedTuple):
    settings: type[Settings]
    function: str
    """Its name in `gkd_offline`, which is imported only when a stage has to run."""
    output: str = ""
    """The file that `out` names within the stage's folder."""


KINDS = {
    "build": Kind(BuildSettings, "build_cache"),
    "distill": Kind(DistillSettings, "distill"),
    "segment": Kind(SegmentSettings, "train_segmenter"),
    "eval": Kind(EvalSettings, "evaluate", "scores.json"),
    "export": Kind(ExportSettings, "export_onnx", "model.onnx"),
}
_KEYS = ("description", "extends", "vars", "gpu", "stages")
MAX_DEPTH = 16
MAX_RUNS = 10_000
MAX_CHARACTERS = 8192


@dataclass
class Stage:
    kind: str
    settings: dict[str, Any]
    variants: dict[str, dict[str, Any]]
    grid: dict[str, list[Any]]
    condition: Any = True
    """The stage is left out if this is empty."""


@dataclass
class Recipe:
    name: str
    description: str
    variables: dict[str, Any]
    stages: dict[str, Stage]
    _filled: dict[str, Any] = field(default_factory=dict, init=False)

    def reference(self, value: Any) -> tuple[str, str] | None:
        """The stage and the variant that `$stage` or `$stage.variant` names."""
        if not (isinstance(value, str) and value.startswith("$")):
            return None
        stage, _, variant = value[1:].partition(".")
        return (stage, variant) if stage in self.stages else None

    def is_left_out(self, stage: str) -> bool:
        return self.substitute(self.stages[stage].condition) in (None, False, "", [])

    def substitute(self, value: Any, depth: int = 0) -> Any:
        """Fill in variables. A value that is just `$name` keeps the variable's type."""
        if depth > MAX_DEPTH:
            raise GkdError(f"{self.name}: {str(value)[:80]} refers to itself, or is nested over {MAX_DEPTH} levels.")
        if isinstance(value, list):
            return self._flat_list(value, depth + 1)
        if not isinstance(value, str) or self.reference(value):
            return value
        if value[:1] == "$" and value[1:] in self.variables:
            return self._variable(value[1:], depth + 1)
        return self._text(value, depth + 1)

    def _variable(self, name: str, depth: int) -> Any:
        """Each is filled in once, or variables that name each other many times would take for ever."""
        if name not in self.variables:
            hint = suggestion(name, [*self.variables, *self.stages])
            raise GkdError(f"{self.name}: ${name} is not a variable or a whole stage.{hint} Write $$ for a plain $.")
        if name not in self._filled:
            self._filled[name] = self.substitute(self.variables[name], depth)
        return self._filled[name]

    def _flat_list(self, items: list[Any], depth: int) -> list[Any]:
        flat: list[Any] = []
        for item in items:
            filled = self.substitute(item, depth)
            flat += filled if isinstance(filled, list) else [filled]
            if len(flat) > MAX_RUNS:
                raise GkdError(f"{self.name}: a list is over the limit of {MAX_RUNS} entries.")
        return flat

    def _text(self, text: str, depth: int) -> str:
        template = string.Template(self._short(text))
        filled = {name: self._variable(name, depth) for name in template.get_identifiers()}
        for name, value in filled.items():
            if isinstance(value, list | dict):
                raise GkdError(f"{self.name}: ${name} holds several values, so it cannot be part of '{text[:80]}'.")
        return self._short(template.safe_substitute(filled))

    def _short(self, text: str) -> str:
        if len(text) > MAX_CHARACTERS:
            raise GkdError(f"{self.name}: '{text[:40]}...' is over the limit of {MAX_CHARACTERS} characters.")
        return text


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def _locate(name: str, beside: Path) -> Path:
    shipped = shipped_recipes()
    if (beside / name).is_file():
        return beside / name
    if name not in shipped:
        raise GkdError(f"{name} is not a file or one of {', '.join(shipped)}.{suggestion(name, shipped)}")
    return shipped[name]


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise GkdError(f"{what} must hold `key: value` lines.")
    return value or {}


def _options(value: Any, what: str) -> dict[str, Any]:
    """Settings, which may be spelt as on the command line."""
    return {key.replace("-", "_"): item for key, item in _mapping(value, what).items()}


def _read_merged(path: Path, depth: int = 0) -> dict[str, Any]:
    own = read_yaml(path)
    for key in own.keys() - set(_KEYS):
        raise GkdError(f"{path}: unknown key '{key}'.{suggestion(key, _KEYS)}")
    if depth > MAX_DEPTH:
        raise GkdError(f"{path} extends itself.")
    base = _read_merged(_locate(str(own["extends"]), path.parent), depth + 1) if "extends" in own else {}
    stages = dict(base.get("stages", {}))
    for name, stage in _mapping(own.get("stages"), f"{path}: stages").items():
        if stage is None and name in stages:
            del stages[name]
        else:
            stages[name] = {**stages.get(name, {}), **_options(stage, f"{path}: the stage {name}")}
    variables, on_gpu = (_mapping(own.get(key), f"{path}: {key}") for key in ("vars", "gpu"))
    inherited = {name: value for name, value in base.get("gpu", {}).items() if name not in variables}
    variables = {**base.get("vars", {}), **variables}
    for name in on_gpu.keys() - variables.keys():
        raise GkdError(f"{path}: gpu sets '{name}', which is not a variable.{suggestion(name, variables)}")
    description = str(own.get("description", ""))
    return {"description": description, "vars": variables, "gpu": {**inherited, **on_gpu}, "stages": stages}


def _has_gpu() -> bool:
    from gkd_offline.devices.runtime import default_device  # Other recipes can be read without torch.

    return default_device().type == "cuda"


def _stage(where: str, values: dict[str, Any]) -> Stage:
    settings = dict(values)
    kind = str(settings.pop("run", None))
    if kind not in KINDS:
        raise GkdError(f"{where} needs `run:` with one of {', '.join(KINDS)}.{suggestion(kind, KINDS)}")
    variants = _mapping(settings.pop("variants", None), f"{where}: variants")
    grid = _options(settings.pop("grid", None), f"{where}: grid")
    variants = {name: _options(changes, f"{where}: {name}") for name, changes in variants.items()}
    stage = Stage(kind, settings, variants, grid, settings.pop("if", True))
    for key in (key for part in (settings, grid, *stage.variants.values()) for key in part):
        _check_key(where, kind, key)
    return stage


def _check_key(where: str, kind: str, key: str) -> None:
    if key == "out":
        raise GkdError(f"{where}: a recipe chooses each stage's `out`. Give `gkd run` an --out instead.")
    if key not in (fields := KINDS[kind].settings.model_fields):
        raise GkdError(f"{where}: unknown setting '{key}'.{suggestion(key, [*fields, 'grid', 'variants', 'if'])}")


def _override(recipe: Recipe, text: str) -> None:
    """NAME=VALUE sets a variable. STAGE.KEY=VALUE sets a stage's setting, and KIND.KEY=VALUE all of that kind."""
    target, equals, raw = text.partition("=")
    if not equals:
        raise GkdError(f"--set {text} needs the form NAME=VALUE or STAGE.KEY=VALUE.")
    # Settings convert their own text, so only lists and null need YAML.
    value = parse_yaml(raw, f"--set {target}, a list such as [a, b],") if raw[:1] == "[" or raw == "null" else raw
    owner, dot, key = target.partition(".")
    key = key.replace("-", "_")
    stages = [stage for name, stage in recipe.stages.items() if owner in (name, stage.kind)]
    if not (stages if dot else target in recipe.variables):
        known = [*recipe.stages, *KINDS] if dot else list(recipe.variables)
        raise GkdError(f"--set {text}: '{owner}' is not one of {', '.join(known)}.{suggestion(owner, known)}")
    if not dot:
        recipe.variables[target] = value
    for stage in stages if dot else ():
        _check_key(f"--set {text}", stage.kind, key)
        for part in (stage.grid, *stage.variants.values()):
            part.pop(key, None)
        stage.settings[key] = value


def read_recipe(name: str, overrides: tuple[str, ...] = ()) -> Recipe:
    path = _locate(name, Path())
    merged = _read_merged(path)
    stages = {key: _stage(f"{path}: the stage {key}", values) for key, values in merged["stages"].items()}
    if not stages:
        raise GkdError(f"{path} has no stages.")
    for clash in stages.keys() & merged["vars"].keys():
        raise GkdError(f"{path}: '{clash}' is both a stage and a variable.")
    variables = {**merged["vars"], **(merged["gpu"] if merged["gpu"] and _has_gpu() else {})}
    recipe = Recipe(path.stem, merged["description"], variables, stages)
    for text in overrides:
        _override(recipe, text)
    return recipe
