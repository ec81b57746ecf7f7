"""fp16 runs that overflow."""

import pytest
import torch
from torch import nn

import gkd_offline as gkd
from gkd_offline.training.record import read_run
from gkd_offline.training.stepping import Stepper
from tests.helpers import losses, metrics, same_weights, weights
from tests.stand_in.device import card

pytestmark = pytest.mark.gpu


class Line(gkd.Method):
    """Fits a line. The inputs of the steps in `large` are beyond fp16."""

    samples = 8

    def __init__(self, large=(), gain=1.0, warms=False):
        super().__init__()
        self.large, self.gain, self.warms, self.layer = tuple(large), gain, warms, nn.Linear(1, 1, bias=False)
        nn.init.ones_(self.layer.weight)

    def make_batch(self, draws):
        return {"x": torch.tensor([[1e6 if draw.position // 2 in self.large else 1.0] for draw in draws])}

    def forward(self, batch):
        return {"loss": self.gain * (self.layer(batch["x"]) / batch["x"]).square().mean()}

    def begin(self, folder):
        if self.warms:
            self.layer.weight.data *= self.layer(torch.full_like(self.layer.weight, 1e6)).detach().float() / 5e5
        return {}


def fit(method, out, steps=12, **operation):
    gkd.fit(method, gkd.Schedule(steps, 2, 0.01), out, operation=gkd.Operation(**{"workers": 0, **operation}))
    return out


def column(run, name):
    return [line[name] for line in metrics(run)]


@pytest.mark.parametrize("gain", [1, 300])
def test_the_first_steps_are_not_skipped(tmp_path, gain):
    half, full = (fit(Line(gain=gain), tmp_path / name, precision=name) for name in ("fp16", "fp32"))
    assert set(column(half, "skipped_steps")) == {0}
    assert len(set(column(half, "loss_scale"))) == 1
    assert losses(half) == pytest.approx(losses(full), rel=2e-3)
    assert "loss_scale" not in metrics(full)[-1]


def test_a_rare_overflow_is_skipped_and_counted(tmp_path):
    run = fit(Line(large=[2, 5]), tmp_path, steps=7)
    assert column(run, "skipped_steps") == [0, 0, 1, 1, 1, 2, 2]
    assert column(run, "loss_scale")[-1] == column(run, "loss_scale")[0] / 4
    assert read_run(run)["machine"]["precision"] == "fp16"


@pytest.mark.stand_in
@pytest.mark.parametrize(("has_bf16", "first", "wider", "skipped"), [(True, 0, "bf16", 0), (False, 2, "fp32", 4)])
def test_a_run_that_keeps_overflowing_goes_on_wider(tmp_path, monkeypatch, has_bf16, first, wider, skipped):
    monkeypatch.setattr(card, "has_bf16", has_bf16)
    run = fit(Line(large=range(first, 12)), tmp_path)
    assert (read_run(run)["machine"]["precision"], column(run, "skipped_steps")[-1]) == (wider, skipped)
    assert losses(run)[-1] < 0.97 * losses(run)[1]


def test_a_run_whose_every_step_was_skipped_fails(tmp_path):
    class LateOverflow(Line):
        def make_batch(self, draws):
            return {"x": torch.tensor([[1e6 if draw.position % 2 else 1.0] for draw in draws])}

    with pytest.raises(gkd.GkdError, match=r"Every step overflowed.*bf16"):
        fit(LateOverflow(), tmp_path, steps=2, micro_batch=1)
    assert not list(tmp_path.glob("*.safetensors"))
    assert weights(fit(LateOverflow(), tmp_path, steps=2, precision="bf16"), "weights.safetensors")["layer.weight"] < 1


def test_a_warm_start_that_overflows_is_repeated_wider(tmp_path):
    assert losses(fit(Line(warms=True), tmp_path, steps=1)) == pytest.approx([4], rel=0.02)


@pytest.mark.parametrize("large", [[1, 3], range(1, 12)], ids=["skips", "widens"])
def test_resuming_keeps_the_scale_the_skips_and_the_precision(tmp_path, monkeypatch, large):
    unbroken, step = fit(Line(large), tmp_path / "unbroken"), Stepper.step

    def dying(self, number, *arguments):
        if number == 7:
            raise KeyboardInterrupt
        step(self, number, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "step", dying)
        fit(Line(large), tmp_path / "broken", checkpoint_minutes=0)
    broken = fit(Line(large), tmp_path / "broken")
    for name in ("loss_scale", "skipped_steps"):
        assert column(broken, name) == column(unbroken, name)
    assert same_weights(*(weights(run, "weights.safetensors") for run in (broken, unbroken)))
