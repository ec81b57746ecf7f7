import math

import pytest
import torch

from gkd_offline.encoders.loading import load_encoder
from gkd_offline.heads import HEADS
from gkd_offline.heads.fast import Smoothing
from gkd_offline.heads.head import Labels
from tests.helpers import shape


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("size", [(8, 8), (24, 70), (61, 17)])
def test_every_head_takes_any_height_and_width(student, name, size):
    encoder = load_encoder(student)
    head, features = HEADS[name](encoder, 3), encoder(torch.rand(2, 3, *size) * 255, maps=True)
    probabilities = head.probabilities(head.scores(head(features)))
    (rows, columns), (height, width) = (math.ceil(side / 8) for side in size), probabilities.shape[2:]
    assert height * columns == width * rows
    torch.testing.assert_close(probabilities.sum(1), torch.ones(2, height, width))


def test_the_default_loss_weighs_each_class_by_the_inverse_root_of_its_count():
    """Three pixels of class 0, one of class 1 and two that are ignored."""
    head = HEADS["linear"](shape(4, patch=4), 3)
    labels = Labels(torch.tensor([[[0, 0, 255], [0, 1, 255]]], dtype=torch.uint8), [], [])
    logits = torch.tensor([0.5, 0.2, 0.3]).log().view(1, 3, 1, 1).expand(1, 3, 2, 3)
    common, rare = (1 / math.sqrt(count + 0.002 * 6) for count in (3, 1))
    expected = (3 * common * -math.log(0.5) + rare * -math.log(0.2)) / (3 * common + rare)
    assert head.loss(logits, labels, head.tally(labels))["loss"] == pytest.approx(expected)


def test_smoothing_mixes_only_neighbours_that_look_alike():
    scores = torch.rand(1, 2, 6, 6)
    box = torch.nn.functional.avg_pool2d(scores, 3, 1)
    torch.testing.assert_close(Smoothing(1)(scores, torch.zeros(1, 4, 6, 6))[..., 1:-1, 1:-1], box)
    left = (torch.arange(6) < 3).float().expand(1, 1, 6, 6)
    torch.testing.assert_close(Smoothing(2)(left, 10 * left), left)
