import pytest
import torch
import torch.nn.functional as F

from gkd_offline.encoders.encoder import Features
from gkd_offline.heads.fast import FastHead
from gkd_offline.heads.head import Labels
from gkd_offline.methods.segmentation import labeller
from gkd_offline.methods.segmentation.teaching import TeacherShape

WIDTH = 16


def clusters(centres, counts, seed):
    classes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(classes), WIDTH, generator=torch.Generator().manual_seed(seed))
    return F.pad(torch.tensor(centres), (0, WIDTH - 2))[classes] + noise, classes


@torch.no_grad()
def predicted(tokens, classes, unlabelled, count):
    weight, bias = labeller.self_trained(tokens, F.one_hot(classes, count).float(), unlabelled)
    return F.linear(unlabelled, weight, bias).argmax(1)


def test_the_border_moves_into_the_gap_between_the_new_domains_classes(monkeypatch):
    known = clusters([[-3.0, 0.0], [3.0, 0.0]], [1000, 1000], 0)
    shifted, truth = clusters([[-3.0, -3.0], [0.5, 3.0]], [1000, 1000], 1)
    trained = predicted(*known, shifted, 2)
    monkeypatch.setattr(labeller, "ROUNDS", 0)
    assert (predicted(*known, shifted, 2) == truth).float().mean() < 0.88
    assert (trained == truth).float().mean() > 0.97


def test_a_rare_class_lives_on_and_absent_ones_do_not_appear():
    centres = [[-4.0, 0.0], [4.0, 0.0], [0.0, 5.0], [0.0, -7.0]]
    unlabelled, truth = clusters(centres[:3], [2000, 2000, 40], 1)
    found = predicted(*clusters(centres, [2000, 2000, 40, 500], 0), unlabelled, 5)
    assert (found[truth == 2] == 2).float().mean() > 1 / labeller.MOST_DRIFT
    assert (found == 2).sum() < 60
    assert (found >= 3).sum() < 10


@pytest.mark.parametrize("seed", range(4))
def test_shares_are_held_near_their_first_values_and_otherwise_left_alone(seed):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(2000, 6, generator=generator)
    first = logits.softmax(1).mean(0)
    assert torch.equal(labeller.held_near(logits, first), logits.softmax(1))
    drift = 3 * torch.randn(6, generator=generator)
    ratios = labeller.held_near(logits + drift, first).mean(0) / first
    assert ratios.log().abs().max().exp() < 1.1 * labeller.MOST_DRIFT


def test_a_patchs_shares_are_those_of_its_labelled_pixels():
    labels = torch.randint(4, (2, 6, 9), generator=torch.Generator().manual_seed(0))
    wanted = F.avg_pool2d(F.one_hot(labels).permute(0, 3, 1, 2).float(), 3)[:, :3].permute(0, 2, 3, 1).flatten(0, 2)
    labels = labels.masked_fill(labels == 3, 255).byte()
    assert torch.allclose(labeller.patch_shares(Features(None, [], (2, 3), None), labels, 3), wanted)


def test_a_labeller_names_the_caches_tokens_and_leans_to_rare_classes(monkeypatch):
    centres = [[-4.0, 0.0], [4.0, 0.0], [0.0, 6.0]]
    tokens, classes = clusters(centres, [120, 120, 16], 0)
    pixels, unlabelled = torch.zeros(1, 3, 64, 64), clusters(centres, [120, 120, 16], 1)[0]
    labels = Labels(classes.view(1, 16, 16).repeat_interleave(4, 1).repeat_interleave(4, 2).byte(), [], [])

    def probabilities():
        head = FastHead(TeacherShape(WIDTH, [], 4), 3)
        labelled = Features(F.pad(tokens[None], (0, 0, 1, 0)), [], (16, 16), pixels)
        labeller.fit_labeller(head, [(labelled, labels)], unlabelled)
        assert all(parameter.requires_grad for parameter in head.parameters())  # Or checkpoints would lose them.
        return head.classify(head.normalised(unlabelled)).softmax(1)

    leaning = probabilities()
    monkeypatch.setattr(labeller, "STUDENT_POWER", 0)
    assert (leaning.argmax(1) == classes).float().mean() > 0.95
    gain = leaning / probabilities()
    assert (gain[:, 2] / gain[:, 0]).mean().item() == pytest.approx((120 / 16) ** 0.3, rel=0.05)
