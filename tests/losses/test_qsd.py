from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from gkd_offline.encoders.encoder import Masking, load_encoder
from gkd_offline.losses.qsd import DistillationLoss, Head, Weights
from gkd_offline.losses.warm_start import RidgeFit
from gkd_offline.methods.distillation import Distiller


def test_loss_and_gradients_match_the_official_code():
    """The file holds random inputs and weights, and the losses and gradients that GKD's code gave in fp32."""
    golden = load_file(Path(__file__).with_name("qsd.safetensors"))
    loss = DistillationLoss(12, 20, "qsd", Weights())
    loss.load_state_dict({key: golden[key] for key in loss.state_dict()})
    full, masked = (golden[f"student_{name}"].requires_grad_() for name in ("full", "masked"))
    terms = loss(full, masked, golden["teacher"])
    terms["loss"].backward()
    found = {"grad_student_full": full.grad, "grad_student_masked": masked.grad, "loss": terms.pop("loss")}
    for name, value in {**found, **{f"loss_{name}": term for name, term in terms.items()}}.items():
        assert (value - golden[name]).norm() <= 1e-4 * golden[name].norm(), name


@pytest.mark.parametrize("masked_target", [False, True])
def test_one_and_a_half_passes_equal_two(student, masked_target):
    torch.manual_seed(0)
    pixels, mask, teacher = torch.rand(5, 3, 32, 32) * 255, torch.rand(2, 16) < 0.5, torch.randn(7, 17, 48)
    loss = DistillationLoss(32, 48, "qsd", Weights())
    model = Distiller(load_encoder(student), loss, lambda _: teacher if masked_target else teacher[:5])
    seen = []
    model.student.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    ours = model({"pixels": pixels, "mask": mask})["loss"]
    assert seen == [7]
    masking = Masking(torch.cat([mask, torch.zeros(3, 16, dtype=torch.bool)]), model.mask_token)
    mask_teacher = torch.cat([teacher[5:], teacher[2:5]]) if masked_target else None
    plain = loss(model.student(pixels).tokens, model.student(pixels, masking).tokens, teacher[:5], mask_teacher)["loss"]
    torch.testing.assert_close(ours, plain)
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(plain, parameters))


def test_the_warm_start_recovers_a_linear_teacher():
    torch.manual_seed(0)
    student = torch.randn(200, 10, 32)
    teacher = torch.nn.functional.layer_norm(student, (32,)) @ torch.randn(32, 64) + 0.3
    fit = RidgeFit(head := Head(32, 64, soft=True))
    for part in zip(student.split(64), teacher.split(64), strict=True):
        fit.add(*part)
    fit.apply()
    assert (head(student, teacher) - teacher).square().sum() < 1e-3 * teacher.square().sum()
