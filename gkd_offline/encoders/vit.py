"""timm's plain ViTs, on a grid of any shape."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.layers import resample_patch_embed
from torch import Tensor, nn

from gkd_offline.encoders.encoder import Encoder, Grid, Masking, as_map, as_tokens
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import Resize

DINOV2_GRID, DINOV2_PATCH = (37, 37), 14


class VitEncoder(Encoder):
    """It runs the model's own blocks, but embeds for itself: timm resizes positions in a way that harms DINOv2."""

    def __init__(self, model: Any, mask_token: Tensor | None, pretrained: bool) -> None:
        self.width, self.map_widths = model.embed_dim, [model.embed_dim] * 4
        token = torch.zeros(self.width) if mask_token is None else mask_token
        super().__init__(model, model.pretrained_cfg, model.patch_embed.patch_size[0], token, pretrained)
        self._fixed_positions: dict[tuple[Grid, torch.device], Tensor] = {}

    @property
    def taps(self) -> list[int]:
        """The blocks whose outputs are the four maps."""
        return [max(0, round(len(self.model.blocks) * share) - 1) for share in (1 / 3, 1 / 2, 2 / 3, 1)]

    @property
    def depends_on_revision(self) -> bool:
        return self._is_dinov2_with_registers or (self.model.cls_token is None and self.model.num_prefix_tokens == 1)

    @property
    def _is_dinov2_with_registers(self) -> bool:
        return "dinov2" in self.architecture and getattr(self.model, "reg_token", None) is not None

    def _encode(self, images: Tensor, grid: Grid, masking: Masking | None, maps: bool) -> tuple[Tensor, list[Tensor]]:
        model, prefix, taps = self.model, self.model.num_prefix_tokens, self.taps if maps else []
        tokens, tapped = model.norm_pre(self._embed(images, grid, masking)), {}
        for number, (block, rotation) in enumerate(zip(model.blocks, self._rotations(grid), strict=True)):
            tokens = block(tokens, **rotation)
            if number in taps:
                tapped[number] = as_map(tokens[:, prefix:], grid)
        norm = model.fc_norm if isinstance(model.norm, nn.Identity) else model.norm  # EVA02 keeps it in fc_norm.
        tokens = norm(tokens)
        has_cls = model.cls_token is not None or (self.revision, prefix) == (1, 1)
        if prefix != 1 or not has_cls:
            cls = tokens[:, :1] if has_cls else tokens[:, prefix:].mean(1, keepdim=True)
            tokens = torch.cat([cls, tokens[:, prefix:]], 1)
        return tokens, [tapped[tap] for tap in taps]

    def _embed(self, images: Tensor, grid: Grid, masking: Masking | None) -> Tensor:
        model = self.model
        patches = model.patch_embed.norm(as_tokens(model.patch_embed.proj(images)))
        if masking is not None:
            patches = torch.where(masking.mask[..., None], masking.token.to(patches.dtype), patches)
        learned = (getattr(model, name, None) for name in ("cls_token", "dist_token", "reg_token"))
        prefix = [token.expand(patches.shape[0], -1, -1) for token in learned if token is not None]
        tokens = torch.cat([*prefix, patches], 1)
        return tokens if model.pos_embed is None else tokens + self._positions(grid)

    def _rotations(self, grid: Grid) -> list[dict[str, Tensor]]:
        """Each block's rotary embedding, as its keyword argument."""
        model = self.model
        if getattr(model, "rope", None) is None:
            return [{}] * len(model.blocks)
        own = getattr(model.rope, "feat_shape", None)
        if own is None or tuple(own) == grid:
            angles = model.rope.get_embed(grid)
        else:  # It holds the angles of one grid alone, and must go on holding those.
            model.rope.update_feat_shape(grid)
            angles = model.rope.get_embed(grid)
            model.rope.update_feat_shape(own)
        return [{"rope": own} for own in (angles if model.rope_mixed else [angles] * len(model.blocks))]

    def _positions(self, grid: Grid) -> Tensor:
        """(1, prefix + N, C). Frozen positions are kept for the last grid."""
        learned = self.model.pos_embed
        if not learned.requires_grad and (grid, learned.device) in self._fixed_positions:
            return self._fixed_positions[grid, learned.device]
        positions = self._resized_positions(grid, self.patch)
        unplaced = self.model.num_prefix_tokens + math.prod(grid) - positions.shape[1]
        positions = F.pad(positions, (0, 0, unplaced, 0))
        if isinstance(learned, nn.Parameter) and not (learned.requires_grad or torch.compiler.is_compiling()):
            self._fixed_positions = {(grid, learned.device): positions}
        return positions

    def _resized_positions(self, grid: Grid, patch: int) -> Tensor:
        own = tuple(self.model.patch_embed.grid_size)
        if grid == own:
            return self.model.pos_embed
        prefix, spatial = self.model.pos_embed.tensor_split([-math.prod(own)], dim=1)
        how: dict[str, Any] = {"size": grid, "antialias": self._is_dinov2_with_registers and self.revision > 1}
        if (own, self.patch, patch, prefix.shape[1]) == (DINOV2_GRID, DINOV2_PATCH, DINOV2_PATCH, 1):
            # DINOv2 without registers was trained with this slightly larger scale factor.
            how = {"scale_factor": [(side + 0.1) / DINOV2_GRID[0] for side in grid]}
        return torch.cat([prefix, as_tokens(F.interpolate(as_map(spatial, own), mode="bicubic", **how))], 1)

    @torch.no_grad()
    def resize(self, size: int | None, patch: int, method: Resize) -> Self:
        embedding = self.model.patch_embed
        rows, columns = embedding.grid_size if size is None else (size // patch, size // patch)
        if (rows * patch, columns * patch, patch) == (*embedding.img_size, self.patch):
            return self
        kernel = embedding.proj.weight.detach().clone()
        if patch != self.patch and method == "pinv":
            kernel = resample_patch_embed(kernel, [patch, patch])
        elif patch != self.patch:
            kernel = F.interpolate(kernel, patch, mode="bicubic")
        positions = None if self.model.pos_embed is None else self._resized_positions((rows, columns), patch).clone()
        # timm sets the shapes, and we set the values.
        self.model.set_input_size(img_size=(rows * patch, columns * patch), patch_size=(patch, patch))
        embedding.proj.weight.copy_(kernel)
        if positions is not None:
            self.model.pos_embed.copy_(positions)
        self._fixed_positions = {}
        return super().resize(size, patch, method)

    def keep_blocks(self, count: int | None) -> Self:
        depth = len(self.model.blocks)
        if count is None or count == depth:
            return self
        if count > depth:
            raise GkdError(f"--blocks {count} is more than the {depth} that this {self.architecture} has.")
        if getattr(self.model, "rope_mixed", False):
            raise GkdError(f"--blocks cannot cut {self.architecture}, whose rotations are learned for all its blocks.")
        self.model.blocks = self.model.blocks[:count]
        self._changed_arguments["depth"] = count
        return self
