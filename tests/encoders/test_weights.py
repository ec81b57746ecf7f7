import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from gkd_offline.encoders import weights
from gkd_offline.encoders.encoder import Masking
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.names import canonical_name, is_local
from gkd_offline.errors import GkdError
from tests.helpers import real_weights, relative_error, same_weights

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels_of(size):
    return torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0)) * 255


def normalised(pixels, mean=IMAGENET[0], std=IMAGENET[1]):
    return (pixels / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@torch.no_grad()
def shaken(model):
    """Weights of which no two are alike, so that one in the wrong place shows."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


@torch.no_grad()
def assert_same_tokens(encoder, theirs, size, registers=0, **normalisation):
    pixels = pixels_of(size)
    wanted = theirs(normalised(pixels, **normalisation))
    wanted = torch.cat([wanted[:, :1], wanted[:, 1 + registers :]], 1)
    assert relative_error(encoder.resize(size, encoder.patch, "pinv")(pixels).tokens, wanted) < 1e-9


def transformers_model(kind="Dinov2Model", **options):
    kind = getattr(pytest.importorskip("transformers"), kind)
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 518, "patch_size": 14}
    return shaken(kind(kind.config_class(**shape | options)))


@pytest.mark.parametrize(
    ("kind", "options", "saving"),
    [
        ("Dinov2Model", {}, {}),
        ("Dinov2Model", {"use_swiglu_ffn": True}, {"max_shard_size": "300kB"}),
        ("Dinov2Model", {"use_swiglu_ffn": True, "qkv_bias": False}, {"save_original_format": False}),
        ("Dinov2ForImageClassification", {"mlp_ratio": 2, "use_mask_token": False}, {}),
        ("Dinov2WithRegistersModel", {}, {}),
        ("Dinov2WithRegistersForImageClassification", {"num_register_tokens": 1}, {}),
    ],
)
def test_a_transformers_folder_gives_transformers_tokens(tmp_path, kind, options, saving):
    (model := transformers_model(kind, **options)).save_pretrained(tmp_path / "theirs", **saving)
    own = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.1]}
    (tmp_path / "theirs/preprocessor_config.json").write_text(json.dumps({f"image_{k}": v for k, v in own.items()}))
    load_encoder(str(tmp_path / "theirs")).save(tmp_path / "ours")
    registers = getattr(model.config, "num_register_tokens", 0)
    for folder in ("theirs", "ours"):
        encoder = load_encoder(str(tmp_path / folder))
        assert_same_tokens(encoder, lambda images: model.base_model(images)[0], 56, registers, **own)


def test_a_transformers_file_keeps_its_mask_token_and_loads_strictly(tmp_path):
    (model := transformers_model(image_size=56)).save_pretrained(tmp_path)
    encoder, mask = load_encoder(str(file := tmp_path / "model.safetensors")), torch.rand(2, 16) < 0.5
    found = encoder(pixels_of(56), Masking(mask, encoder.mask_token)).tokens
    torch.testing.assert_close(found, model(normalised(pixels_of(56)), mask)[0], atol=1e-4, rtol=1e-4)
    save_file({key: value.clone() for key, value in load_file(file).items() if key != "layernorm.bias"}, file)
    with pytest.raises(GkdError, match=r"norm\.bias"):
        load_encoder(str(tmp_path))
    for change, message in ({"hidden_act": "relu"}, "hidden_act relu"), ({"model_type": "bert"}, "type bert"):
        (tmp_path / "config.json").write_text(json.dumps({**model.config.to_dict(), **change}))
        with pytest.raises(GkdError, match=message):
            load_encoder(str(tmp_path))


def test_dinov2_from_the_hub_gives_transformers_tokens():
    name = real_weights("facebook/dinov2-small")
    model, encoder = pytest.importorskip("transformers").AutoModel.from_pretrained(name), load_encoder(name)
    # The same weights under timm's name resize their positions in another way, so their caches must not mix.
    assert encoder.fingerprint() != load_encoder(real_weights("dinov2_vits14")).fingerprint()
    assert_same_tokens(encoder, lambda images: model(images)[0], 56)


def test_a_path_is_never_taken_for_a_model_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spellings = [f"{prefix}facebook/dinov2-small" for prefix in ("", "hf-hub:", "hf_hub:")]
    assert {(canonical_name(name), is_local(name)) for name in spellings} == {(spellings[1], False)}
    (tmp_path / spellings[0]).mkdir(parents=True)
    assert (canonical_name(spellings[0]), is_local(spellings[0])) == (str(tmp_path / spellings[0]), True)
    with pytest.raises(GkdError, match=r"not a known model.*hf-hub:runs/studnet"):
        load_encoder("runs/studnet")


@pytest.fixture
def refusing_hub(tmp_path, monkeypatch):
    """Points the Hub's client at a server here, which gives every request the answer in the list."""
    answer = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(answer[0])
            self.send_header("X-Error-Code", answer[1])
            self.end_headers()

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/owner/name/resolve/main/file"
        monkeypatch.setattr("huggingface_hub.file_download.hf_hub_url", lambda *_, **__: address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield answer
        server.shutdown()


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "resnet10t"])
def test_only_the_networks_faults_blame_the_network(refusing_hub, name):
    for *answer, message in [
        (401, "GatedRepo", "Accept its terms.*HF_TOKEN"),
        (403, "", "Accept its terms.*HF_TOKEN"),
        (404, "RepoNotFound", "no such model"),
        (404, "EntryNotFound", "404"),
    ]:
        refusing_hub[:] = answer
        with pytest.raises(GkdError, match=message) as caught:
            load_encoder(name)
        assert "network" not in str(caught.value)
    with pytest.raises(GkdError, match=r"^(?!.*network).*tag"):
        load_encoder("resnet10t.no_such_weights")
    refusing_hub[:] = 407, ""  # A proxy lets nothing through.
    with pytest.raises(GkdError, match="Check the network"):
        load_encoder(name)


def as_meta_saves_it(stock):
    """A timm DINOv3's weights under the names of DINOv3's own code."""
    names = {"reg_token": "storage_tokens", "gamma_1": "ls1.gamma", "gamma_2": "ls2.gamma"}
    if hasattr(stock.blocks[0].mlp, "fc1_g"):
        names |= {"fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"}
    state = {".".join(names.get(part, part) for part in k.split(".")): v for k, v in stock.state_dict().items()}
    zeros = torch.zeros(stock.embed_dim)
    for prefix in (f"blocks.{block}.attn" for block in range(len(stock.blocks))):
        query, value = (state.pop(f"{prefix}.{part}_bias", zeros) for part in "qv")
        state[f"{prefix}.qkv.bias"] = torch.cat([query, zeros, value])
        state[f"{prefix}.qkv.bias_mask"] = torch.cat([zeros + 1, zeros, zeros + 1])
    return {**state, "mask_token": zeros[None] + 2, "rope_embed.periods": torch.ones(16)}


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "vit_small_plus_patch16_dinov3_qkvb"])
def test_metas_dinov3_loads_and_prints_nothing(tmp_path, capsys, name):
    stock = shaken(timm.create_model(name, depth=2))
    torch.save(as_meta_saves_it(stock), file := tmp_path / "weights.pth")
    assert_same_tokens(encoder := load_encoder(str(file)), stock.forward_features, 32, 4)
    assert (encoder.mask_token.mean(), capsys.readouterr().out) == (2, "")
    encoder.save(tmp_path / "saved")
    assert same_weights(load_encoder(str(tmp_path / "saved")).model.state_dict(), stock.state_dict())


def test_a_dinov3_that_may_have_learnt_from_satellites_must_say_so(tmp_path):
    torch.save(as_meta_saves_it(timm.create_model("vit_large_patch16_dinov3", depth=1)), file := tmp_path / "large.pth")
    with pytest.raises(GkdError, match=r"lvd1689m or vit_large_patch16_dinov3\.sat493m="):
        load_encoder(str(file))
    file = file.rename(tmp_path / "dinov3_vitl16_pretrain_sat493m-eadcf0ff.pth")
    assert load_encoder(str(file)).model.pretrained_cfg["mean"] == (0.430, 0.411, 0.296)


def test_the_output_of_gkds_converter_loads(tmp_path):
    """It is a student's weights alone: a DeiT with a mask token, no LayerScale and patches of 14."""
    stock = shaken(timm.create_model("deit_tiny_patch16_224", patch_size=14, img_size=56, num_classes=0))
    torch.save({**stock.state_dict(), "mask_token": torch.ones(1, 192)}, file := tmp_path / "converted.pth")
    for name in ("", "deit_tiny_distilled_patch16_224_no_token="):
        assert_same_tokens(encoder := load_encoder(f"{name}{file}"), stock.forward_features, 56)
        assert encoder.mask_token.sum() == 192
    with pytest.raises(GkdError, match="width 192, 12 blocks"):
        load_encoder(f"deit_small_patch16_224={file}")


@pytest.fixture
def narrow(monkeypatch):
    """Every timm model is built small, to be quick."""
    create = timm.create_model
    small = {"depth": 2, "embed_dim": 384}
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **{**small, **options}))


@pytest.mark.parametrize("size", [224, 64])
@pytest.mark.parametrize("name", ["deit3_small_patch16_224", "vit_small_patch16_36x1_224"])
def test_a_named_file_is_that_model_and_an_unnamed_one_is_not_guessed(tmp_path, narrow, name, size):
    stock = shaken(timm.create_model(name, num_classes=0, img_size=size))
    save_file(stock.state_dict(), file := tmp_path / "headless.safetensors")
    own = {key: stock.pretrained_cfg[key] for key in ("mean", "std")}
    assert_same_tokens(load_encoder(f"{name}={file}"), stock.forward_features, size, **own)
    with pytest.raises(GkdError, match="NAME="):
        load_encoder(str(file))


def test_a_dinov2_file_is_one_teacher_with_or_without_its_name(tmp_path, narrow):
    save_file(timm.create_model("vit_small_patch14_dinov2").state_dict(), file := tmp_path / "headless.safetensors")
    assert load_encoder(str(file)).fingerprint() == load_encoder(f"dinov2_vits14={file}").fingerprint()


def test_the_papers_deit_is_the_distilled_one_without_its_token(tmp_path, monkeypatch):
    distilled, create = shaken(timm.create_model("deit_tiny_distilled_patch16_224")), weights.timm_model
    monkeypatch.setattr(
        weights, "timm_model", lambda name, *rest, **options: distilled if rest[0] else create(name, *rest, **options)
    )
    load_encoder(name := "deit_tiny_distilled_patch16_224_no_token").save(tmp_path / "saved")
    stock = timm.create_model(f"local-dir:{tmp_path / 'saved'}", pretrained=True)
    assert (stock.num_prefix_tokens, canonical_name(name).split(".")[0]) == (1, stock.pretrained_cfg["architecture"])
    positions = distilled.pos_embed[:, [0, *range(2, 198)]]
    wanted = {key: positions if key == "pos_embed" else distilled.state_dict()[key] for key in stock.state_dict()}
    assert same_weights(stock.state_dict(), wanted)
    torch.save({"model": distilled.state_dict()}, file := tmp_path / "deit.pth")
    assert same_weights(load_encoder(f"{name}={file}").model.state_dict(), wanted)
