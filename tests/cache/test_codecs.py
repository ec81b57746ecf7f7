import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gkd_offline as gkd
from gkd_offline.cache.codecs import Axes, Compact, Fp16, Int8, stack
from tests.helpers import real_weights, relative_error, shared


def round_trip(codec, tokens):
    return codec.restore(stack([codec.unpack(codec.pack(parts)) for parts in codec.encode(tokens)]))


def make_tokens(seed, count, width, scale, outlier):
    tokens = torch.randn(2, count, width, generator=torch.Generator().manual_seed(seed)) * scale
    tokens[0, 0, 0] *= outlier
    return tokens


TOKENS = st.builds(
    make_tokens,
    st.integers(0, 999),
    st.integers(2, 40),
    st.integers(2, 40),
    st.sampled_from([1e-2, 1, 10]),
    st.sampled_from([1, 1000]),
)


@given(TOKENS)
def test_int8_is_within_half_a_step_of_every_value(tokens):
    half_step = tokens.abs().amax(-1, keepdim=True) / 254
    assert ((round_trip(Int8(*tokens.shape[1:]), tokens) - tokens).abs() <= half_step * 1.001).all()


@given(TOKENS)
def test_fp16_is_a_plain_cast(tokens):
    assert torch.equal(round_trip(Fp16(*tokens.shape[1:]), tokens), tokens.half().float())


@given(TOKENS, st.sampled_from([1e-4, 0.018, 0.25]))
def test_compact_holds_its_budget_on_tokens_unlike_those_it_was_fitted_to(tokens, budget):
    _, count, width = tokens.shape
    codec = Compact(count, width, budget, Axes.fit(make_tokens(7, 50, width, 1, 1) + 0.1))
    for found, wanted in zip(round_trip(codec, tokens), tokens, strict=True):
        assert relative_error(found, wanted) <= budget


def test_zero_tokens_survive_and_huge_ones_are_refused():
    zeros = torch.zeros(1, 3, 4)
    assert torch.equal(round_trip(Int8(3, 4), zeros), zeros)
    assert round_trip(Compact(3, 4, 0.02, Axes.fit(torch.randn(9, 4))), zeros).abs().max() < 1e-3
    with pytest.raises(gkd.GkdError, match="too large"):
        Fp16(3, 4).encode(zeros + 1e6)


def test_compact_stores_dinov2_b_in_3_2_bits_at_2_percent(tmp_path):
    name, tokens = real_weights("dinov2_vitb14"), {}
    for data in ("photos", "camvid/train"):
        images, out = sorted(shared(f"data/{data}").rglob("*.[jJ]*"))[::6][:50], tmp_path / data
        gkd.build_cache(teacher=name, images=images, out=out, size=224, patch=14, views=1, codec="fp16")
        tokens[data] = torch.stack([torch.cat([r.cls[None], r.patches]) for r in gkd.open_cache(out)])
    for fitted, own in tokens.items():
        codec = Compact(257, 768, 0.018, Axes.fit(own[8:]))
        stored = sum(part.nbytes for parts in codec.encode(own[:8]) for part in codec.pack(parts).values())
        assert 8 * stored / own[:8].numel() <= 3.2, fitted
        for other in tokens.values():
            assert relative_error(round_trip(codec, other[:8]), other[:8]) <= 0.02


@given(TOKENS, st.sampled_from([1, 1e5, torch.nan]))
def test_quantising_without_a_wait_gives_the_same_or_says_that_it_did_not(tokens, factor):
    tokens[1, 1, 1] *= factor
    shape = tokens.shape[1:]
    for codec in (Int8(*shape), Fp16(*shape), Compact(*shape, 0.018, Axes.identity(shape[1]))):
        quantised, sound = codec.quantise_unchecked(tokens)
        assert {f.name: f.shape for f in codec.quantised_fields()} == {k: v.shape[1:] for k, v in quantised.items()}
        if sound:
            assert tokens.isfinite().all()
            torch.testing.assert_close(quantised, codec.quantise(tokens), rtol=0, atol=0)
