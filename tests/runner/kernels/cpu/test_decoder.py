import dataclasses

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu

from runner.kernels.cpu.attention import NativeAttention
from runner.kernels.cpu.decoder import NativeDecoder
from runner.kernels.cpu.decoder_layer import Caches, DecoderLayer, DecoderNorm, FusedAttention, FusedFeed
from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.cpu.memory import Arena
from runner.kernels.paged import AttentionBatch, HeadShape, Scoring
from runner.kernels.reference import ReferenceAttention
from runner.kernels.weights import Weights

# No size is a whole number of vectors.
SIZE, INNER, HEADS, KV_HEADS, HEAD_DIM = 50, 77, 6, 2, 20
SHAPES = {
    "query": (HEADS * HEAD_DIM, SIZE),
    "key": (KV_HEADS * HEAD_DIM, SIZE),
    "value": (KV_HEADS * HEAD_DIM, SIZE),
    "output": (SIZE, HEADS * HEAD_DIM),
    "gate": (INNER, SIZE),
    "up": (INNER, SIZE),
    "down": (SIZE, INNER),
}
SETTINGS = {"scale": 0.2, "window": 9, "softcap": 3.0}
NORMS = {"attention_norm": SIZE, "mlp_norm": SIZE, "query_norm": HEAD_DIM, "key_norm": HEAD_DIM}


def random_layer(library, index):
    weights = {name: Weights(torch.randn(shape) / 8, torch.randn(shape[0])) for name, shape in SHAPES.items()}
    matrices = {name: PackedMatrix(library, [each], Arena()) for name, each in weights.items()}
    norms = {name: DecoderNorm(torch.rand(size) + 0.5, 0.01) for name, size in NORMS.items()}
    mlp = tuple(matrices.pop(name) for name in ("gate", "up", "down"))
    mixer_norm, feed_norm = norms.pop("attention_norm"), norms.pop("mlp_norm")
    mixer = FusedAttention(**matrices, **norms, index=index, head_dim=HEAD_DIM, **SETTINGS)
    return DecoderLayer(mixer_norm, mixer, feed_norm, FusedFeed(mlp=mlp)), weights


def reference_layer(layer, weights, hidden, cos, sin, step):
    def project(name, x):
        return linear(x, weights[name].values, weights[name].bias)

    def normalise(norm, x):
        return rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)

    def rotate(x):
        turned, still = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        low, high = turned.chunk(2, dim=-1)
        return torch.cat([turned * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None], still], -1)

    normed = normalise(layer.mixer_norm, hidden)
    query, key, value = (
        project(name, normed).unflatten(1, (-1, HEAD_DIM)) for name in ("query", "key", "value")
    )
    query, key = (
        rotate(normalise(layer.mixer.query_norm, query)),
        rotate(normalise(layer.mixer.key_norm, key)),
    )
    cache, (batch,) = step.attention[layer.mixer.index], step.batches
    attended = ReferenceAttention()(query, key, value, cache, batch, Scoring(**SETTINGS))
    hidden = hidden + project("output", attended.flatten(1))
    normed = normalise(layer.feed_norm, hidden)
    return hidden + project("down", silu(project("gate", normed)) * project("up", normed))


def new_step(kernel, widths):
    """Two prompts, each in a block of its own."""
    slots = torch.cat([torch.arange(widths[0]), 64 + torch.arange(widths[1])])
    tables = [torch.tensor(it, dtype=torch.int32) for it in ([0, widths[0], sum(widths)], widths, [[0], [1]])]
    shape = HeadShape(KV_HEADS, HEAD_DIM, HEAD_DIM)
    caches = {index: kernel.lay_out(torch.zeros(3, 64 * shape.size)[:2], shape) for index in range(2)}
    return Caches([AttentionBatch(slots, *tables, 64, 64)], caches, {0: 0, 1: 0}, None, {})


@pytest.mark.parametrize("rotary_dim", [HEAD_DIM, 6])
def test_fused_layers_match_torch(library, rotary_dim):
    torch.manual_seed(0)
    layers = [random_layer(library, index) for index in range(2)]
    decoder = NativeDecoder([layer for layer, _ in layers])
    for widths in ([1, 1], [60, 3]):
        hidden, (cos, sin) = torch.randn(sum(widths), SIZE), torch.rand(2, sum(widths), rotary_dim)
        actual = decoder(hidden[None], cos[None], sin[None], new_step(NativeAttention(library), widths))
        step = new_step(ReferenceAttention(), widths)
        for layer, weights in layers:
            hidden = reference_layer(layer, weights, hidden, cos, sin, step)
        torch.testing.assert_close(actual[0], hidden, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wanted", [[], [0, 1, 19, 21, 22]], ids=str)
def test_skipping_unwanted_tokens_changes_neither_the_wanted_nor_the_cache(library, wanted):
    torch.manual_seed(0)
    decoder = NativeDecoder([random_layer(library, index)[0] for index in range(2)])
    inputs = torch.randn(1, 23, SIZE), *torch.rand(2, 1, 23, HEAD_DIM)
    whole, trimmed = (new_step(NativeAttention(library), [20, 3]) for _ in range(2))
    expected = decoder(*inputs, whole)[0]
    actual = decoder(*inputs, trimmed, torch.tensor(wanted, dtype=torch.int64))[0]
    assert actual[wanted].equal(expected[wanted])
    assert not actual.equal(expected)
    assert trimmed.attention[1].keys.equal(whole.attention[1].keys)
    assert trimmed.attention[1].values.equal(whole.attention[1].values)


def test_parts_that_do_not_fit_together_are_refused(library):
    layer, _ = random_layer(library, 0)
    with pytest.raises(ValueError, match="do not fit together"):
        NativeDecoder(
            [dataclasses.replace(layer, feed=FusedFeed(mlp=(*layer.feed.mlp[:2], layer.mixer.output)))]
        )
    with pytest.raises(ValueError, match="cannot take"):
        NativeDecoder([layer])(*torch.zeros(3, 1, 2, SIZE), new_step(NativeAttention(library), [1, 1]))
