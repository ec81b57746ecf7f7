"""transformers' Mask2Former on four given feature maps: the speed yardstick and the tests' parity reference."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Mask2FormerConfig
from transformers.models.mask2former import modeling_mask2former as stock


class TransformersHead(nn.Module):
    def __init__(self, width: int, classes: int, points: int = 12544) -> None:
        super().__init__()
        config = Mask2FormerConfig(num_labels=classes, train_num_points=points)
        self.pixel_decoder = stock.Mask2FormerPixelDecoder(config, [width] * 4)
        self.transformer = stock.Mask2FormerTransformerModule(config.feature_size, config)
        self.classify = nn.Linear(config.hidden_dim, classes + 1)
        self.weights = {"loss_cross_entropy": 2.0, "loss_mask": 5.0, "loss_dice": 5.0}
        self.criterion = stock.Mask2FormerLoss(config, self.weights)
        nn.init.normal_(self.pixel_decoder.level_embed)  # Used alone, the decoder leaves it uninitialised.

    def forward(self, maps: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The class logits (B, Q, K + 1) and mask logits (B, Q, h, w) of every decoder output."""
        scaled = [F.interpolate(m, scale_factor=s, mode="bilinear") for m, s in zip(maps, (4, 2, 1, 0.5), strict=True)]
        pixels = self.pixel_decoder(scaled)
        output = self.transformer(pixels.multi_scale_features, pixels.mask_features)
        classes = [self.classify(state.transpose(0, 1)) for state in output.intermediate_hidden_states]
        return classes, list(output.masks_queries_logits)

    def losses(self, maps: list[Tensor], labels: Tensor) -> dict[str, Tensor]:
        """Each weighted term, summed over the decoder outputs."""
        classes, masks = ([part.float() for part in parts] for parts in self(maps))
        present = [label.unique().long() for label in labels]
        present = [ids[ids != 255] for ids in present]
        targets = [(label == ids[:, None, None]).float() for label, ids in zip(labels, present, strict=True)]
        earlier = [
            {"masks_queries_logits": m, "class_queries_logits": c}
            for m, c in zip(masks[:-1], classes[:-1], strict=True)
        ]
        terms = self.criterion(masks[-1], classes[-1], targets, present, earlier)
        return {
            name: weight * torch.stack([value for key, value in terms.items() if key.startswith(name)]).sum()
            for name, weight in self.weights.items()
        }
