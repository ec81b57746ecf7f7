"""The line between the training machinery and what it trains."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from gkd_offline.devices.loading import Batch
from gkd_offline.encoders.stored import load_weights, save_weights
from gkd_offline.training.sampler import Draw

WEIGHTS = "weights.safetensors"
Metrics = dict[str, float]


class Treatment(NamedTuple):
    """How the optimiser treats a parameter."""

    decays: bool
    lr_scale: float = 1.0
    hidden: bool = False
    """An inner weight matrix, whose updates Muon orthogonalises."""


class Method(nn.Module):
    """What `fit` trains. It needs `samples`, `make_batch` and `forward`.

    Checkpoints hold its buffers and the parameters that need gradients. `begin` and `validate` run in eval mode,
    under the run's mixed precision.
    """

    samples: int
    """How many make an epoch."""
    validate_every: int | None = None
    """Steps between validations. By default a twentieth of the run, at least 100."""
    thread_safe = False
    """Whether two micro-batches may pass through it at once: it draws nothing and changes no buffer."""

    def make_batch(self, draws: list[Draw]) -> Batch:
        """A dict of CPU tensors. It runs in loader workers, and takes all that is random from each draw."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Named means over the batch's samples, of which "loss" is minimised."""
        raise NotImplementedError

    def tally(self, batch: Batch) -> Tensor | None:
        """Counts that the loss divides by. `batch["tally"]` is their sum over the whole step, scaled to its share."""
        return None

    def treatment(self, name: str, parameter: nn.Parameter) -> Treatment:
        hidden = "embed" not in name and parameter.ndim in (2, 4) and min(parameter.shape[:2]) > 3
        return Treatment(decays=parameter.ndim > 1, hidden=hidden)

    def begin(self, folder: Path) -> Metrics:
        """Runs in every process before the first step, and not on resuming. Returns where the run begins."""
        return {}

    def validate(self, step: int, folder: Path) -> Metrics:
        """Runs in the first process."""
        return {}

    def end(self, step: int, folder: Path) -> Metrics:
        """The validation after the last step."""
        return self.validate(step, folder)

    def setback(self, history: list[Metrics]) -> str | None:
        """How the run ended clearly worse than it began, if it did. `history` has the lines of metrics.jsonl."""
        return None

    def save(self, folder: Path, history: list[Metrics]) -> dict[str, Any]:
        """Write what was trained, and return the facts for the run's result."""
        save_weights(self, folder / WEIGHTS)
        return {}

    def load(self, folder: Path) -> None:
        """Take what a finished run saved, when `fit` is repeated."""
        if (folder / WEIGHTS).is_file():
            load_weights(self, folder / WEIGHTS)

    def tidy(self, folder: Path) -> None:
        """Remove what only an unfinished run needs."""
