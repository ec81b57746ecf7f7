from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import Categorical, kl_divergence

from gkd_offline.encoders.encoder import Masking
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.losses import make_loss
from gkd_offline.losses.loss import Tokens
from gkd_offline.losses.qsd import QueryLoss
from gkd_offline.methods.distillation.lessons import Lessons
from gkd_offline.methods.distillation.method import Distillation
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import DistillSettings
from tests.helpers import relative_error


def test_loss_and_gradients_match_the_official_code():
    """The file holds random inputs and weights, and the losses and gradients that GKD's code gave in fp32."""
    golden = load_file(Path(__file__).with_name("qsd.safetensors"))
    loss = QueryLoss(12, 20)
    loss.load_state_dict({key: golden[key] for key in loss.state_dict()})
    full, masked = (golden[f"student_{name}"].requires_grad_() for name in ("full", "masked"))
    terms = loss(Tokens(full, golden["teacher"], masked, golden["teacher"]))
    terms["loss"].backward()
    found = {"grad_student_full": full.grad, "grad_student_masked": masked.grad, "loss": terms.pop("loss")}
    for name, value in {**found, **{f"loss_{name}": term for name, term in terms.items()}}.items():
        assert (value - golden[name]).norm() <= 1e-4 * golden[name].norm(), name


@pytest.mark.parametrize("masked_target", [False, True])
def test_one_and_a_half_passes_equal_two(student, masked_target):
    torch.manual_seed(0)
    pixels, mask, teacher = torch.rand(5, 3, 32, 32) * 255, torch.rand(2, 16) < 0.5, torch.randn(7, 17, 48)
    loss = QueryLoss(32, 48)
    lessons = Lessons(ViewSpec(), 48, 1, [0], [], lambda _: teacher if masked_target else teacher[:5], {})
    model = Distillation(load_encoder(student), loss, lessons, DistillSettings(cache="c"))
    seen = []
    model.student.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    ours = model({"pixels": pixels, "mask": mask})["loss"]
    assert seen == [7]
    masking = Masking(torch.cat([mask, torch.zeros(3, 16, dtype=torch.bool)]), model.mask_token)
    mask_teacher = torch.cat([teacher[5:], teacher[2:5]]) if masked_target else teacher[:5]
    full, masked = model.student(pixels).tokens, model.student(pixels, masking).tokens
    plain = loss(Tokens(full, teacher[:5], masked, mask_teacher))["loss"]
    torch.testing.assert_close(ours, plain)
    parameters = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(ours, parameters), torch.autograd.grad(plain, parameters))


@pytest.mark.parametrize("name", ["qsd", "cwd"])
def test_the_warm_start_recovers_a_linear_teacher(name):
    torch.manual_seed(0)
    student = torch.randn(400, 10, 32)
    teacher = torch.nn.functional.layer_norm(student, (32,)) @ torch.randn(32, 64) / 6 + 0.3
    sample = list(map(Tokens, student.split(16), teacher.split(16)))
    loss, tokens = make_loss(name, 32, 64, {}, unused=["mask_weight"]), Tokens(student, teacher)
    cold = loss(tokens)["loss"]
    loss.warm_start(sample)
    assert loss(tokens)["loss"] < 0.05 * cold
    assert name == "cwd" or relative_error(loss.predict(tokens).detach(), teacher[:, 1:]) < 1e-3


def test_cwd_is_each_channels_divergence_over_the_patches():
    torch.manual_seed(0)
    loss, student, teacher = make_loss("cwd", 3, 4, {}), torch.randn(2, 6, 3), 5 * torch.randn(2, 6, 4)
    spreads = (Categorical(logits=tokens[:, 1:].mT / 4) for tokens in (teacher, loss.module.project(student)))
    torch.testing.assert_close(loss(Tokens(student, teacher))["loss"], 16 * kl_divergence(*spreads).mean())
