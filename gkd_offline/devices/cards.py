"""Telling why torch cannot use a machine's NVIDIA card."""

import functools
import logging
import os
import re
import shutil
import warnings

import torch

from gkd_offline.errors import GkdError

log = logging.getLogger(__name__)
BUILDS = "pytorch.org/get-started lists the builds"
OR_THE_CPU = "To use the CPU instead, set CUDA_VISIBLE_DEVICES=-1."


def has_usable_card() -> bool:
    """Whether to run on CUDA. A card that is there and cannot be used is an error: the CPU would take days."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        _refuse_missing_kernels()
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        _refuse_failed_driver(" ".join(str(warning.message) for warning in caught))
    return available


def _refuse_failed_driver(complaint: str) -> None:
    if not torch.backends.cuda.is_built():
        _note_a_cpu_build()
        return
    # Cards are counted without starting CUDA. torch complains only once in a process, but starting it fails each time.
    if "too old" not in complaint and not torch.cuda.device_count():
        return
    complaint = complaint or _error_on_starting()
    if "too old" in complaint or "driver version is insufficient" in complaint:
        found = re.search(r"found version (\d+)(\d\d)\d", complaint)
        supported = f", which supports CUDA {found[1]}.{int(found[2])}," if found else ""
        raise GkdError(
            f"The NVIDIA driver{supported} is too old for this torch, which is built for CUDA {torch.version.cuda}. "
            f"Update the driver, or install torch and torchvision for an older CUDA: {BUILDS}. {OR_THE_CPU}"
        )
    raise GkdError(f"torch cannot start this machine's GPU: {complaint.strip()} Check nvidia-smi. {OR_THE_CPU}")


def _error_on_starting() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error)
    return "it is not available."


@functools.cache
def _note_a_cpu_build() -> None:
    if shutil.which("nvidia-smi"):
        log.warning("This machine has an NVIDIA driver, but its torch is for the CPU only. For the GPU, %s.", BUILDS)


def _refuse_missing_kernels() -> None:
    """Kernels serve later cards of their own generation. "compute" ones are compiled for any later card."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    card = torch.cuda.get_device_properties(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    own = 10 * card.major + card.minor
    if not built or any(int(n) <= own and (kind == "compute" or int(n) // 10 == card.major) for kind, n in built):
        return
    is_old = own < min(int(number) for _, number in built)
    cure = "an older CUDA, such as 12.6" if is_old else "a newer CUDA"
    raise GkdError(
        f"This torch, built for CUDA {torch.version.cuda}, has no kernels for the {card.name} (compute capability "
        f"{card.major}.{card.minor}). Install torch and torchvision for {cure}: {BUILDS}. {OR_THE_CPU}"
    )
