"""Parity with transformers' Mask2Former."""

import re

import pytest
import torch

from benchmarks.reference import TransformersHead
from gkd_offline.encoders.encoder import Features
from gkd_offline.heads.head import Labels
from gkd_offline.heads.mask2former.deformable import sample_grids, sample_rows
from gkd_offline.heads.mask2former.head import Mask2Former
from gkd_offline.heads.mask2former.loss import mask_loss, mask_tally
from gkd_offline.heads.mask2former.prediction import MaskPrediction
from tests.helpers import shape

RENAMES = [
    (r"input_projections\.(\d)\.0", r"inputs.\1.conv"),
    (r"input_projections\.(\d)\.1", r"inputs.\1.norm"),
    (r"encoder\.(layers\.\d)\.self_attn\.", r"\1.attention."),
    (r"encoder\.(layers\.\d)\.self_attn_layer_norm", r"\1.norm"),
    (r"\.encoder\.", "."),
    ("sampling_offsets", "offsets"),
    ("attention_weights", "weights"),
    ("value_proj", "value"),
    ("output_proj|out_proj|mask_projection", "out"),
    ("fc1", "feed_forward.up"),
    ("fc2", "feed_forward.down"),
    ("final_layer_norm", "feed_forward.norm"),
    (r"adapter_1\.0", "lateral.conv"),
    (r"adapter_1\.1", "lateral.norm"),
    (r"layer_1\.0", "merge"),
    (r"layer_1\.1", "merge_norm"),
    (r"^transformer(\.decoder)?", "query_decoder"),
    ("^classify", "query_decoder.classify"),
    (r"queries_embedder\.weight", "position_embed"),
    (r"queries_features\.weight", "query_embed"),
    (r"level_embed\.weight", "level_embed"),
    ("_attn_layer_norm", "_attn.norm"),
    ("self_attn", "mutual"),
    ("cross_attn", "cross"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("layernorm", "norm"),
    (r"mask_predictor\.mask_embedder\.(\d)\.0", lambda match: f"to_mask.{2 * int(match[1])}"),
]


def as_ours(state):
    renamed = {}
    for key, value in state.items():
        for pattern, replacement in RENAMES:
            key = re.sub(pattern, replacement, key)
        if "in_proj_" in key:
            renamed |= {
                key.replace("in_proj_", f"{n}."): v
                for n, v in zip(("query", "key", "value"), value.chunk(3), strict=True)
            }
        elif not key.startswith("criterion"):
            renamed[key] = value
    return renamed


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    stock, ours = TransformersHead(48, 5, points=200), Mask2Former(shape(48), 5)
    ours.load_state_dict(as_ours(stock.state_dict()), strict=True)
    return stock, ours, [torch.randn(2, 48, 6, 8) for _ in range(4)]


def test_it_has_19_9_million_parameters():
    assert round(sum(p.numel() for p in Mask2Former(shape(384), 19).parameters()) / 1e6, 1) == 19.9


def test_all_ten_outputs_match(pair):
    stock, ours, maps = pair
    (classes, masks), prediction = stock(maps), ours(Features(None, maps, (6, 8), None))
    assert len(classes) == prediction.classes.shape[1] == 10
    for layer in range(10):
        torch.testing.assert_close(prediction.classes[:, layer], classes[layer], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(prediction.masks(layer), masks[layer], atol=1e-4, rtol=1e-4)


def test_losses_and_gradients_match_on_the_same_points(pair, monkeypatch):
    stock, ours, maps = pair
    labels = torch.tensor([[[0, 1], [3, 255]], [[4, 4], [2, 4]]]).repeat_interleave(24, 1).repeat_interleave(32, 2)
    rand = torch.rand

    def same_points(*shape, **_):
        return rand(shape[-2:], generator=torch.Generator().manual_seed(shape[-2])).expand(shape).clone()

    monkeypatch.setattr(torch, "rand", same_points)
    wanted = stock.losses(maps, labels)
    labels = Labels(labels, [torch.tensor([0, 1, 3]), torch.tensor([2, 4])], [0, 0])
    found = mask_loss(
        ours(Features(None, maps, (6, 8), None)), labels, mask_tally(labels, 100), 200, ignored_as_negative=True
    )
    for mine, theirs in (("class", "loss_cross_entropy"), ("bce", "loss_mask"), ("dice", "loss_dice")):
        torch.testing.assert_close(found[mine], wanted[theirs], atol=0, rtol=1e-4)
    found["loss"].backward()
    sum(wanted.values()).backward()
    gradients = as_ours({name: parameter.grad for name, parameter in stock.named_parameters()})
    for name, parameter in ours.named_parameters():
        assert (parameter.grad - gradients[name]).norm() <= 2e-3 * gradients[name].norm() + 1e-4, name


def test_ignored_pixels_get_no_gradient_and_classes_may_outnumber_queries():
    torch.manual_seed(0)
    labels = torch.full((1, 32, 32), 255)
    labels[0, :, :12] = torch.arange(12) // 3
    features = torch.randn(1, 8, 16, 16, requires_grad=True)
    prediction = MaskPrediction(torch.randn(1, 2, 3, 5), torch.randn(1, 2, 3, 8), features)
    labels = Labels(labels, [torch.arange(4)], [0])
    mask_loss(prediction, labels, mask_tally(labels, 3), 300, ignored_as_negative=False)["loss"].backward()
    assert features.grad[..., :6].any()
    assert not features.grad[..., 8:].any()


def test_the_sparse_sampler_equals_grid_sample_even_far_outside():
    torch.manual_seed(0)
    grids = [(1, 1), (3, 3), (4, 9)]
    inputs = [torch.randn(2, 46, 2, 4), torch.randn(2, 9, 2, 3, 4, 2) * 4 + 1, torch.rand(2, 9, 2, 3, 4)]
    values, where, weights = (tensor.requires_grad_() for tensor in inputs)
    outputs = [sample(values, grids, where, weights) for sample in (sample_rows, sample_grids)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), inputs) for output in outputs), atol=1e-4, rtol=1e-4
    )


@pytest.mark.gpu
def test_the_loss_of_all_images_at_once_equals_that_of_each_alone(monkeypatch):
    """A GPU pads the targets. Here the images have none, two, and more than there are queries."""
    torch.manual_seed(0)
    pixels = torch.full((3, 32, 32), 255, dtype=torch.uint8)
    pixels[1, :20], pixels[1, :7], pixels[2, :, :24] = 3, 1, torch.arange(24) // 6
    parts, rand, found = (torch.randn(3, 2, 3, 5), torch.randn(3, 2, 3, 8), torch.randn(3, 8, 16, 16)), torch.rand, []

    def the_cpus_points(*shape, generator, device):
        return rand(*shape, generator=torch.Generator().manual_seed(generator.initial_seed() + shape[-2])).to(device)

    monkeypatch.setattr(torch, "rand", the_cpus_points)
    for device in ("cpu", "cuda"):
        prediction = MaskPrediction(*(part.to(device, copy=True).requires_grad_() for part in parts))
        labels = Labels(pixels.to(device), [own[own != 255].unique().long().to(device) for own in pixels], [1, 2, 3])
        terms = mask_loss(prediction, labels, mask_tally(labels, 3), 300, ignored_as_negative=False)
        terms["loss"].backward()
        found.append([value.cpu() for value in (*terms.values(), *(part.grad for part in prediction))])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
