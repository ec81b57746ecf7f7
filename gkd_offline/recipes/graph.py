"""From a recipe's stages to its runs: variants and grids multiply, and so does all that follows them."""

import graphlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gkd_offline import own_code
from gkd_offline.errors import GkdError, suggestion
from gkd_offline.recipes.identity import Keys
from gkd_offline.recipes.recipe import KINDS, MAX_RUNS, Recipe, Stage
from gkd_offline.training.record import IMPLIED_BY_FORMAT_1, RUN, read_run

_READS = {
    "cache": ("build",),
    "model": ("segment",),
    **dict.fromkeys(("teacher", "student", "encoder", "init"), ("distill", "segment")),
}


@dataclass(frozen=True)
class Step:
    """One run of a stage."""

    stage: str
    kind: str
    settings: Any
    folder: Path
    parents: dict[str, "Step"]
    """The earlier steps that it reads, by their folders."""
    choices: dict[tuple[str, str], Any]
    """The variant and the grid values that led to it, by stage and key."""

    @property
    def key(self) -> str:
        return self.folder.name

    def title(self, seeds: bool = True) -> str:
        """Its choices in words. Without seeds, it names the group that a mean is taken over."""
        shown = (v if not key else f"{key}={v}" for (_, key), v in self.choices.items() if seeds or key != "seed")
        return ", ".join(dict.fromkeys(shown))


def _alternatives(
    recipe: Recipe, name: str, stage: Stage
) -> Iterator[tuple[dict[str, Any], dict[tuple[str, str], Any]]]:
    if recipe.is_left_out(name):
        return
    grid = {key: recipe.substitute(values) for key, values in stage.grid.items()}
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise GkdError(f"{recipe.name}: the grid of {name} needs a list for {key}, such as [1, 2].")
    if math.prod(map(len, grid.values())) * (len(stage.variants) or 1) > MAX_RUNS:
        raise GkdError(f"{recipe.name}: the grid of {name} is over the limit of {MAX_RUNS} runs.")
    for variant, changes in (stage.variants or {"": {}}).items():
        fixed = {
            key: _present(recipe, recipe.substitute(value)) for key, value in {**stage.settings, **changes}.items()
        }
        for point in itertools.product(*grid.values()):
            chosen = dict(zip(grid, point, strict=True))
            choices = {(name, ""): variant} if variant else {}
            yield {**fixed, **chosen}, {**choices, **{(name, key): value for key, value in chosen.items()}}


def _present(recipe: Recipe, value: Any) -> Any:
    """A list loses the stages that are left out."""
    if not isinstance(value, list):
        return value
    return [item for item in value if not ((named := recipe.reference(item)) and recipe.is_left_out(named[0]))]


def _references(recipe: Recipe, values: dict[str, Any]) -> list[str]:
    items = (item for value in values.values() for item in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(item for item in items if recipe.reference(item)))


def _agree(recipe: Recipe, choices: list[tuple[tuple[str, str], Any]]) -> bool:
    """Stages that list the same variants, or the same grid for a key, move together instead of multiplying."""
    seen: dict[tuple[str, str], Any] = {}
    for (stage, key), value in choices:
        options = recipe.stages[stage].grid[key] if key else list(recipe.stages[stage].variants)
        if seen.setdefault((key, repr(options)), value) != value:
            return False
    return True


def expand(recipe: Recipe, store: Path, keys: Keys) -> list[Step]:
    """Every step, each after those that it reads. All settings are checked here, before anything runs."""
    options = {name: list(_alternatives(recipe, name, stage)) for name, stage in recipe.stages.items()}
    needs = {
        name: [ref[0] for values, _ in own for text in _references(recipe, values) if (ref := recipe.reference(text))]
        for name, own in options.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise GkdError(f"{recipe.name}: the stages {' and '.join(error.args[1][1:])} need each other.") from None
    steps: list[Step] = []
    for name in order:
        for values, own in options[name]:
            texts = _references(recipe, values)
            for parents in itertools.product(*(_named(recipe, steps, text) for text in texts)):
                choices = [item for part in (*(parent.choices for parent in parents), own) for item in part.items()]
                if _agree(recipe, choices):
                    steps.append(
                        _step(recipe, name, values, dict(zip(texts, parents, strict=True)), dict(choices), store, keys)
                    )
                if len(steps) > MAX_RUNS:
                    raise GkdError(f"{recipe.name} is over the limit of {MAX_RUNS} runs.")
    return steps


def _named(recipe: Recipe, steps: list[Step], text: str) -> list[Step]:
    stage, variant = recipe.reference(text) or ("", "")
    if variant and variant not in (known := recipe.stages[stage].variants):
        raise GkdError(f"{recipe.name}: {stage} has no variant '{variant}'.{suggestion(variant, known)}")
    return [step for step in steps if step.stage == stage and variant in ("", step.choices.get((stage, "")))]


def _step(
    recipe: Recipe,
    name: str,
    values: dict[str, Any],
    parents: dict[str, Step],
    choices: dict[tuple[str, str], Any],
    store: Path,
    keys: Keys,
) -> Step:
    def resolve(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [resolve(key, item) for item in value]
        if not (isinstance(value, str) and value in parents):
            return value
        if parents[value].kind not in _READS.get(key, ()):
            raise GkdError(f"{recipe.name}, stage {name}: {key} cannot be {value}, a {parents[value].kind} stage.")
        return str(parents[value].folder)

    kind = recipe.stages[name].kind
    options = {key: resolve(key, value) for key, value in values.items() if value is not None}
    if kind == "eval" and isinstance(options.get("model"), list):
        raise GkdError(f"{recipe.name}, stage {name}: give one model. To score several, make each a variant.")
    if kind in ("distill", "segment"):  # A seed carries on to the training that follows it.
        for parent in parents.values():
            if parent.kind in ("distill", "segment"):
                options.setdefault("seed", parent.settings.seed)
    if "code" in KINDS[kind].settings.model_fields and (code := _own_classes(parents.values())):
        options.setdefault("code", code)
    by_folder = {str(parent.folder): parent for parent in parents.values()}
    try:
        settings = KINDS[kind].settings.parse({**options, "out": store})
        folder = _folder(kind, settings, store, keys, {path: parent.key for path, parent in by_folder.items()})
    except GkdError as error:
        raise GkdError(f"{recipe.name}, stage {name}: {error}") from None
    return Step(
        name,
        kind,
        settings.model_copy(update={"out": folder / KINDS[kind].output}),
        folder,
        by_folder,
        choices,
    )


def _own_classes(parents: Iterable[Step]) -> list[Any]:
    """The user's classes that earlier stages were given, which their models need in order to load."""
    settings = [vars(parent.settings) for parent in parents]
    parts = (part for own in settings for part in (*map(own.get, ("student", "encoder", "head")), *own.get("code", ())))
    return list(dict.fromkeys(filter(own_code.is_own, parts)))


def _folder(kind: str, settings: Any, store: Path, keys: Keys, upstream: dict[str, str]) -> Path:
    """A stored run keeps its place when a recipe comes to spell out a newer setting, at the value that the run had."""
    implied = IMPLIED_BY_FORMAT_1.get(kind, {})
    spelt = [key for key, value in settings.changed(*implied).items() if value == implied[key]]
    defaults = {key: type(settings).model_fields[key].default for key in spelt}
    earlier = store / keys.of(kind, settings.model_copy(update=defaults), upstream)
    if spelt and (earlier / RUN).is_file() and all(read_run(earlier)["settings"][key] == implied[key] for key in spelt):
        return earlier
    return store / keys.of(kind, settings, upstream)
