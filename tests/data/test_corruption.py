import numpy as np
import torch

from gkd_offline.data.corruption import corrupt, draw_corruption, stack_corruptions


def changes(chance, count=40):
    return stack_corruptions([draw_corruption(np.random.default_rng(seed), chance) for seed in range(count)])


def test_an_image_that_is_spared_is_unchanged():
    pixels = torch.randint(256, (40, 3, 20, 70), dtype=torch.uint8)
    torch.testing.assert_close(corrupt(pixels, changes(0)), pixels.float(), atol=1e-3, rtol=0)


def test_changes_are_strong_stay_in_range_and_move_nothing():
    pixels = torch.full((40, 3, 33, 65), 60.0)
    pixels[..., 10:23, 40:53] = 200
    changed = corrupt(pixels, changes(1))
    assert 0 <= changed.min() <= changed.max() <= 255
    assert changed.mean((1, 2, 3)).min() < 0.5 * pixels.mean() < 1.2 * pixels.mean() < changed.mean((1, 2, 3)).max()
    edges = changed.mean(1)[:, 12:21].mean(1).diff()
    assert (edges.argmax(1) == 39).all()


def test_an_image_does_not_depend_on_its_batch():
    pixels, all_changes = torch.rand(4, 3, 16, 16) * 255, changes(1, 4)
    alone = corrupt(pixels[2:3], {name: part[2:3] for name, part in all_changes.items()})
    torch.testing.assert_close(alone, corrupt(pixels, all_changes)[2:3], atol=1e-3, rtol=0)
