"""Compiling, with torch's real tracer and a backend that only records its graphs."""

from functools import partial

import pytest
import torch
from torch import nn

import gkd_offline as gkd
from gkd_offline.devices.compiling import Compiler, repeated_layers
from gkd_offline.training.record import read_run
from tests.helpers import losses


@pytest.fixture
def compile_with(monkeypatch):
    """Makes `change(graph, number)` the backend. Returns the list that gets the graphs."""

    def install(change=lambda graph, number: graph.forward):
        def backend(graph, inputs):
            graphs.append(graph)
            return change(graph, len(graphs))

        graphs = []
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
        return graphs

    yield install
    torch.compiler.reset()


class Regression(gkd.Method):
    samples = 8

    def __init__(self, width=3):
        super().__init__()
        torch.manual_seed(0)
        self.width, self.layers = width, nn.Sequential(nn.Linear(width, 4), nn.ReLU(), nn.Linear(4, 1))

    def make_batch(self, draws):
        return {"x": torch.tensor([[float(draw.sample)] * self.width for draw in draws])}

    def forward(self, batch):
        return {"loss": (self.layers(batch["x"]) - 1).square().mean()}


def fit(method, out, **operation):
    gkd.fit(method, gkd.Schedule(3, 5, 0.01), out, operation=gkd.Operation(precision="fp32", **operation))
    return out


def compiled_layers(run):
    return read_run(run)["machine"]["compiled_layers"]


def test_a_distillation_compiles_only_for_its_steps(tmp_path, distill, encoder, compile_with):
    """One graph for the blocks and one for each term. The probe, validation and the pictures have other shapes."""
    graphs, run = compile_with(), distill(tmp_path, compile=True)
    assert (len(graphs), compiled_layers(run)) == (3, 2 + 3)
    assert losses(run) == pytest.approx(losses(encoder), rel=1e-4)


def test_mask2formers_layers_compile_whole(tmp_path, segment, compile_with, caplog):
    compile_with()
    options = {"head": "mask2former-lite", "steps": 2, "val_fraction": 0, "precision": "fp32"}
    compiled, eager = (segment(tmp_path / str(on), compile=on, **options) for on in (True, False))
    blocks, adapters, pixel_layers, query_layers = 2, 3, 2, 3
    assert compiled_layers(compiled) == blocks + adapters + pixel_layers + query_layers, caplog.text
    assert losses(compiled) == pytest.approx(losses(eager), rel=1e-3)


def test_a_users_method_is_compiled_in_each_of_many_runs(tmp_path, compile_with):
    graphs = compile_with()
    with torch._dynamo.config.patch(recompile_limit=1):
        runs = [fit(Regression(width), tmp_path / str(width), compile=True) for width in (1, 2, 3)]
    assert (len(graphs), [compiled_layers(run) for run in runs]) == (3, [1, 1, 1])


def fails(graph, number):
    raise RuntimeError("no compiler")


def fails_on_the_second_shape(graph, number):
    return graph.forward if number == 1 else fails(graph, number)


def differs(graph, number):
    return lambda *inputs: [1.1 * output for output in graph(*inputs)]


def fails_backward(graph, number):
    def forward(*inputs):
        outputs = graph(*inputs)
        outputs[0].register_hook(partial(fails, number=number))
        return outputs

    return forward


@pytest.mark.parametrize("fault", [fails, fails_on_the_second_shape, differs, fails_backward])
def test_compiling_is_kept_only_if_it_works(tmp_path, compile_with, fault):
    graphs = compile_with(fault)
    compiled, eager = (fit(Regression(), tmp_path / str(on), compile=on, micro_batch=3) for on in (True, False))
    assert graphs
    assert compiled_layers(compiled) == 0
    assert losses(compiled) == losses(eager)


def test_dropout_is_not_taken_for_a_fault(compile_with):
    compile_with()
    model = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5) for _ in range(2)))
    compiler = Compiler(list(repeated_layers(model)))
    compiler.check(lambda: model(torch.randn(9, 3, 8)).sum().backward())
    assert compiler.count == 2
    assert not any("forward" in vars(layer) for layer in model)
