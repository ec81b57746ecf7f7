"""Any module's weights, in one file."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from gkd_offline.errors import GkdError
from gkd_offline.files import write_bytes


def save_weights(module: nn.Module, path: Path) -> None:
    # Copies, since safetensors refuses weights that share memory.
    write_bytes(path, save({name: value.cpu().contiguous().clone() for name, value in module.state_dict().items()}))


def load_weights(module: nn.Module, path: Path) -> nn.Module:
    try:
        module.load_state_dict(load_file(path), strict=True)
    except (SafetensorError, RuntimeError, OSError) as error:
        reason = " ".join(str(error).split())[:300]
        raise GkdError(f"{path} is missing, is damaged, or does not fit the model: {reason}") from error
    return module
