"""A frozen ViT whose tokens are always finite."""

import logging

import torch
from torch import Tensor

from gkd_offline.devices.runtime import autocast, pick_precision, wider_precision
from gkd_offline.encoders.encoder import REVISION, Masking
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.names import canonical_name
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.errors import GkdError
from gkd_offline.settings.base import Precision
from gkd_offline.settings.cache import ViewSpec

log = logging.getLogger(__name__)


class Teacher:
    def __init__(
        self, name: str, spec: ViewSpec, device: torch.device, precision: Precision, fingerprint: str | None = None
    ) -> None:
        """Given the `fingerprint` that a cache or a run has stored, it computes as it did for them."""
        encoder = load_encoder(name)
        if not isinstance(encoder, VitEncoder):
            raise GkdError(f"--teacher {name} is not a ViT.")
        self.name, self.fingerprint, self.width = canonical_name(name), encoder.fingerprint(), encoder.width
        if fingerprint == self.fingerprint:
            encoder.revision = 1
        elif encoder.depends_on_revision:
            self.fingerprint += f"-r{REVISION}"
        self.encoder = encoder.resize(spec.size, spec.patch, spec.resize).freeze().to(device)
        self.device, self.precision = device, pick_precision(precision, device)

    @torch.no_grad()
    def unchecked(self, pixels: Tensor, mask: Tensor | None = None) -> Tensor:
        """Tokens that may have overflowed. Nothing here waits for the device."""
        with autocast(self.device, self.precision):
            return self.encoder(pixels, None if mask is None else Masking(mask, self.encoder.mask_token)).tokens.float()

    def __call__(self, pixels: Tensor, mask: Tensor | None = None) -> Tensor:
        """(B, 3, H, W) pixels and an optional (B, N) mask to fp32 tokens (B, 1 + N, C)."""
        while not (tokens := self.unchecked(pixels, mask)).sum().isfinite():
            if (wider := wider_precision(self.precision, self.device)) is None:
                raise GkdError(f"{self.name} gives non-finite features even in fp32. Its weights are damaged.")
            log.warning("%s overflows in %s, so it runs in %s.", self.name, self.precision, wider)
            self.precision = wider
        return tokens
