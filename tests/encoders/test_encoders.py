import argparse
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import gkd_offline as gkd
from gkd_offline.devices import attention
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.names import ALIASES
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.settings.cache import ViewSpec
from tests.helpers import real_weights, relative_error, same_records, save_model, shared

CPU = torch.device("cpu")


@pytest.mark.parametrize(("patch", "masked"), [(14, False), (14, True), (16, False)])
def test_the_teacher_matches_the_official_code(patch, masked):
    golden = load_file(shared("golden/dinov2_vits14.safetensors"))
    teacher = Teacher(
        real_weights("dinov2_vits14"), ViewSpec(size=8 * patch, patch=patch, resize="bicubic"), CPU, "fp32"
    )
    found = teacher(golden[f"patch{patch}.pixels"][None], golden["patch14.mask"][None] if masked else None)[0]
    assert relative_error(found, golden[f"patch{patch}.{'masked_' * masked}tokens"]) ** 0.5 < 1e-4


SHALLOW = {"depth": 2}
REAL = [
    "dinov2_vits14",
    "dinov2_vits14_reg",
    "deit_tiny_patch16_224",
    "dino_vits16",
    "resnet18",
    "mobilenetv3_small_100",
]
RANDOM = {
    "deit_tiny_distilled_patch16_224": SHALLOW,
    "eva02_tiny_patch14_224": SHALLOW,
    "vit_small_patch16_dinov3": SHALLOW,
    "vit_giant_patch14_reg4_dinov2": {"depth": 2, "embed_dim": 96},
    "vit_base_patch16_siglip_224": {"depth": 2, "embed_dim": 96},
    "convnext_atto": {},
}


def stock_tokens(stock, pixels):
    mean, std = (torch.tensor(stock.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    images = (pixels / 255 - mean) / std
    if not hasattr(stock, "patch_embed"):
        return stock.forward_intermediates(images, indices=1, intermediates_only=True)[0]
    tokens = stock.forward_features(images)
    return (stock.fc_norm(tokens) if isinstance(stock.norm, torch.nn.Identity) else tokens)[
        :, stock.num_prefix_tokens :
    ]


@pytest.mark.parametrize("family", [*REAL, *RANDOM])
def test_every_family_builds_distils_loads_in_timm_and_trains_a_head(
    tmp_path, build, distill, segment, teacher, family
):
    name = real_weights(family) if family in REAL else save_model(tmp_path / "weights", family, **RANDOM[family])
    is_vit = not family.startswith(("resnet", "mobilenet", "convnext"))
    cache = build(tmp_path / "cache", teacher=name if is_vit else teacher, size=60, patch=12, limit=3, codec="fp16")
    assert gkd.verify_cache(cache, live=1, precision="fp32")["live_error"] < 1e-6
    run = distill(tmp_path / "run", cache=cache, student=name, steps=2, precision="auto")
    stock = timm.create_model(f"local-dir:{run / 'encoder'}", pretrained=True).eval()
    pixels = gkd.open_cache(cache)[0].pixels[None]
    ours = load_encoder(str(run)).resize(60, 12, "pinv")(pixels, maps=True)
    torch.testing.assert_close(
        ours.tokens[:, 1:] if is_vit else ours.maps[-1], stock_tokens(stock, pixels), atol=1e-3, rtol=1e-3
    )
    if is_vit:  # The model that was resized in memory is the one that timm rebuilds from the saved folder.
        (untrained := load_encoder(name).resize(60, 12, "pinv")).save(tmp_path / "resized")
        rebuilt = timm.create_model(f"local-dir:{tmp_path / 'resized'}", pretrained=True).eval()
        assert relative_error(gkd.open_cache(cache)[0].patches, stock_tokens(rebuilt, pixels)[0].detach()) < 1e-6
        assert untrained.model.pretrained_cfg["mean"] == pytest.approx(rebuilt.pretrained_cfg["mean"])
    model = segment(tmp_path / "model", encoder=run, head="mask2former-lite", crop=64, steps=1, val_fraction=0)
    assert gkd.load_model(model)(gkd.open_cache(cache).sources()[0].path).shape == (48, 64)


def test_aliases_are_timm_weights_and_taps_are_the_papers():
    assert set(ALIASES.values()) <= set(timm.list_pretrained())
    assert load_encoder("deit_tiny_patch16_224", pretrained=False).taps == [3, 5, 7, 11]
    assert load_encoder("eva02_tiny_patch14_224", pretrained=False).mean.flatten()[0] == pytest.approx(0.48145466 * 255)


def official_layout(registers=False, layer_scale=True):
    """A stock model, and its weights under the names that DINOv2's own code uses."""
    name = "vit_small_patch14_reg4_dinov2" if registers else "vit_small_patch14_dinov2"
    stock = timm.create_model(
        name, depth=24, embed_dim=64, num_heads=1, img_size=64, patch_size=16, init_values=0.5 * layer_scale
    ).eval()
    state = {**stock.state_dict(), "mask_token": torch.ones(1, 64)}
    if registers:
        state["register_tokens"] = state.pop("reg_token")
        state["pos_embed"] = torch.cat([torch.ones(1, 1, 64), state["pos_embed"]], 1)
        state["cls_token"] = state["cls_token"] - 1
    return stock, state


@pytest.mark.parametrize("layout", ["dinov2", "dinov2 with registers", "gkd deit", "gkd dino"])
def test_official_checkpoints_load(tmp_path, layout):
    stock, state = official_layout("registers" in layout, "deit" not in layout)
    if "gkd" in layout:
        others = {"teacher.backbone.cls_token": torch.zeros(1), "student.head.weight": torch.zeros(1)}
        state = {
            "model": {**{f"student.backbone.{k}": v for k, v in state.items()}, **others},
            "args": argparse.Namespace(lr=1),
            "epoch": 9,
        }
    torch.save(state, tmp_path / "weights.pth")
    encoder, pixels = load_encoder(str(tmp_path / "weights.pth")), torch.rand(1, 3, 64, 64) * 255
    torch.testing.assert_close(encoder(pixels).tokens[:, 1:], stock_tokens(stock, pixels), atol=1e-3, rtol=1e-3)
    assert (encoder.taps, encoder.mask_token.sum()) == ([7, 11, 15, 23], 64)
    encoder.save(tmp_path / "saved")
    assert torch.equal(load_encoder(str(tmp_path / "saved"))(pixels).tokens, encoder(pixels).tokens)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_weights_load_strictly_and_run_no_code(tmp_path, student):
    _, state = official_layout()
    cases = [
        ({**state, "extra": torch.ones(1)}, "extra"),
        ({k: v for k, v in state.items() if k != "norm.bias"}, r"norm\.bias"),
    ]
    for broken, message in [*cases, ({"model": state, "args": Payload(str(tmp_path / "ran"))}, "more than tensors")]:
        torch.save(broken, tmp_path / "weights.pth")
        with pytest.raises(gkd.GkdError, match=message):
            load_encoder(str(tmp_path / "weights.pth"))
    assert not (tmp_path / "ran").exists()
    folder = shutil.copytree(student, tmp_path / "folder")
    save_file(
        {k: v for k, v in load_file(f"{student}/model.safetensors").items() if k != "norm.bias"},
        folder / "model.safetensors",
    )
    with pytest.raises(gkd.GkdError, match=r"norm\.bias"):
        load_encoder(str(folder))


@pytest.mark.parametrize("name", ["resnet10t", "deit_tiny_patch16_224"])
def test_a_bare_timm_file_needs_its_name(tmp_path, name):
    state = timm.create_model(name, num_classes=7).state_dict()
    save_file(state, file := tmp_path / "weights.safetensors")
    with pytest.raises(gkd.GkdError, match="NAME="):
        load_encoder(str(file))
    assert all(
        torch.equal(value, state[key]) for key, value in load_encoder(f"{name}={file}").model.state_dict().items()
    )


def test_a_teacher_that_overflows_gets_a_precision_that_works(teacher):
    wide = Teacher(teacher, ViewSpec(size=32, patch=8), CPU, "fp16")
    wide.encoder.model.blocks[0].mlp.fc2.bias[0] = 1e6
    assert wide(torch.zeros(1, 3, 32, 32)).isfinite().all()
    assert wide.precision != "fp16"
    wide.encoder.model.blocks[0].mlp.fc2.bias[0] = torch.nan
    with pytest.raises(gkd.GkdError, match="non-finite"):
        wide(torch.zeros(1, 3, 32, 32))


def test_plain_attention_equals_torchs(monkeypatch):
    monkeypatch.setattr(attention, "SCORES_AT_A_TIME", 150)
    inputs = [torch.randn(3, 3, count, width, requires_grad=True) for count, width in ((7, 4), (9, 4), (9, 5))]
    outputs = attention.attend(*inputs), torch.nn.functional.scaled_dot_product_attention(*inputs, scale=1.0)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), inputs) for output in outputs), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "family", ["deit_tiny_distilled_patch16_224", "eva02_tiny_patch14_224", "vit_small_patch16_dinov3"]
)
def test_a_cut_vit_on_an_oblong_grid_is_timms(tmp_path, family):
    """timm is told the size, and given our positions, as it resizes them its own way."""
    encoder = load_encoder(save_model(tmp_path / "whole", family, depth=3)).keep_blocks(2)
    encoder.save(tmp_path / "cut")
    stock = timm.create_model(f"local-dir:{tmp_path / 'cut'}", pretrained=True).eval()
    pixels = torch.rand(1, 3, 2 * encoder.patch, 5 * encoder.patch) * 255
    stock.set_input_size(img_size=tuple(pixels.shape[2:]))
    if (positions := encoder.model.pos_embed) is not None:
        side = encoder.model.patch_embed.grid_size[0]
        square = positions[:, -side * side :].mT.unflatten(2, (side, side))
        stock.pos_embed.data[:, -10:] = torch.nn.functional.interpolate(square, (2, 5), mode="bicubic").flatten(2).mT
    assert len(stock.blocks) == 2
    torch.testing.assert_close(encoder(pixels).tokens[:, 1:], stock_tokens(stock, pixels), atol=1e-4, rtol=1e-4)
    with pytest.raises(gkd.GkdError, match="more than the 2"):
        encoder.keep_blocks(3)


def test_a_lone_register_is_not_cls(tmp_path):
    options = {"depth": 1, "class_token": False, "reg_tokens": 1, "global_pool": "avg", "img_size": 32}
    tokens = load_encoder(save_model(tmp_path, **options))(torch.rand(1, 3, 32, 32) * 255).tokens
    torch.testing.assert_close(tokens[:, 0], tokens[:, 1:].mean(1))


def test_a_released_cache_of_a_register_model_grows_with_the_targets_that_it_has(tmp_path, build, monkeypatch):
    teacher = save_model(tmp_path / "teacher", "vit_small_patch14_reg4_dinov2", depth=1, embed_dim=48)
    with monkeypatch.context() as released:
        released.setattr(VitEncoder, "_is_dinov2_with_registers", False)
        grown, whole = (build(tmp_path / str(views), teacher=teacher, views=views, codec="fp16") for views in (1, 2))
    same_records(build(grown, teacher=teacher, codec="fp16"), whole, 1e-6)
    new = build(tmp_path / "new", teacher=teacher, codec="fp16")
    assert relative_error(gkd.open_cache(new)[0].patches, gkd.open_cache(whole)[0].patches) > 1e-5
    with pytest.raises(gkd.GkdError, match="different teachers"):
        gkd.distill(cache=[new, whole], out=tmp_path / "run")
