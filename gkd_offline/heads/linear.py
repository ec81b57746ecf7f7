"""A linear probe of the final patch tokens."""

from torch import Tensor, nn

from gkd_offline.encoders.encoder import Features, as_map
from gkd_offline.heads.head import EncoderShape, Head


class LinearHead(Head, nn.Linear):
    lr_gain = 10

    def __init__(self, encoder: EncoderShape, classes: int) -> None:
        nn.Linear.__init__(self, encoder.width, classes)
        self.label_step = max(1, encoder.patch // 4)

    def forward(self, features: Features) -> Tensor:  # type: ignore[override]
        return as_map(nn.Linear.forward(self, features.tokens[:, 1:]), features.grid)
