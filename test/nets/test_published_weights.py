"""The importer, on checkpoints written from the authors' table of keys. Their released files are not used."""

import hashlib
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from torch.nn import functional as F

from beam3r.cli.import_weights import import_weights
from beam3r.errors import InputError
from beam3r.machine import challenge_machine
from beam3r.nets.bundle import load_bundle
from beam3r.nets.mamba3 import Mamba3
from beam3r.nets.published_weights import import_checkpoint

PARTICLES = pytest.mark.parametrize("particle", ["photon", "proton"])


def key_table(particle):
    photon = particle == "photon"
    inputs, a, b, c, projection, heads = (8, 32, 64, 128, 812, 4) if photon else (16, 24, 48, 96, 681, 3)
    layers = {
        "encoder.0": (a, inputs, 4, 4),
        "encoder.2": (b, a, 3, 3),
        "encoder.4": (c, b, 4, 4),
        "encoder.6": (c, c, 4, 4),
        "temporal_conv.conv": (c, 1, 5),
        "decoder.6": (4, a, 1, 1),
    }
    transposed = {"decoder.0": (c, b, 4, 4), "decoder.2": (b, a, 4, 4), "decoder.4": (a, a, 4, 4)}
    for place in "pre", "mid", "post":
        layers |= {f"spatial_{place}.0": (c, 1, 7, 7), f"spatial_{place}.1": (c, c, 1, 1)}
    if photon:
        table = {"bwd_gate": (1,), "bwd_gate2": (1,)}
    else:
        table = {"prefix_enc": (1, 4, 96, 1, 1), "energy_token_embedding.weight": (85, 96)}
        layers |= {"slice_scaler.mlp.1": (24, 96), "slice_scaler.mlp.3": (12, 24), "slice_scaler.mlp.5": (1, 12)}
        layers |= {"proton_output_refiner.residual.0": (16, 8, 3, 3), "proton_output_refiner.residual.2": (4, 16, 1, 1)}
    core = {"in_proj.weight": (projection, c), "dt_bias": (heads,), "D": (heads,), "out_proj.weight": (c, 2 * c)}
    core |= {"B_bias": (heads, 1, 128), "C_bias": (heads, 1, 128), "B_norm.weight": (128,), "C_norm.weight": (128,)}
    for stack in ["blocks", "blocks2", *(["blocks_bwd", "blocks2_bwd"] if photon else [])]:
        for block in 0, 1:
            layers[f"{stack}.{block}.norm"] = (c,)
            table |= {f"{stack}.{block}.core.{key}": shape for key, shape in core.items()}
    for name, shape in (layers | transposed).items():
        table |= {f"{name}.weight": shape, f"{name}.bias": (shape[name in transposed],)}
    return table


def checkpoint(particle):
    """No tensor is zero or neutral, and signals keep their size from layer to layer, so every one shows."""
    torch.manual_seed(0)
    state = {key: torch.randn(shape) for key, shape in key_table(particle).items()}
    return {key: value * (value[0].numel() ** -0.5 if value.ndim > 1 else 0.5) for key, value in state.items()}


def authors_network(state, x, energy_row):
    """The published layers in their order, from the authors' keys, on (plane, channel, row, column)."""
    photon, inputs = "bwd_gate" in state, x

    def layer(function, key, x, *options, **keywords):
        return function(x, state[f"{key}.weight"], state[f"{key}.bias"], *options, **keywords)

    def mix(key, x):
        depthwise = layer(F.conv2d, f"{key}.0", x, padding=3, groups=x.shape[1])
        return x + F.leaky_relu(layer(F.conv2d, f"{key}.1", depthwise), 0.2)

    def stack(name, tokens):
        for block in f"{name}.0", f"{name}.1":
            core = Mamba3(tokens.shape[-1], d_state=128, headdim=64)
            core.load_state_dict({key: state[f"{block}.core.{key}"] for key in core.state_dict()})
            norm = state[f"{block}.norm.weight"], state[f"{block}.norm.bias"]
            tokens = tokens + core(F.layer_norm(tokens, tokens.shape[-1:], *norm, eps=1e-5))
        return tokens

    def depth_pass(suffix, x):
        tokens = x.flatten(2).permute(2, 0, 1)
        if photon:
            backward = stack(f"blocks{suffix}_bwd", tokens.flip(1)).flip(1)
            tokens = stack(f"blocks{suffix}", tokens) + state[f"bwd_gate{suffix}"] * (backward - tokens)
        else:
            prefix = torch.cat(
                [state["energy_token_embedding.weight"][[energy_row]], state["prefix_enc"][0, ..., 0, 0]]
            )
            tokens = stack(f"blocks{suffix}", torch.cat([prefix.repeat(len(tokens), 1, 1), tokens], 1))[:, 5:]
        return tokens.permute(1, 2, 0).reshape(x.shape)

    for index, stride in (0, 2), (2, 1), (4, 2), (6, 2):
        x = F.leaky_relu(layer(F.conv2d, f"encoder.{index}", x, stride, 1), 0.2)
    x = depth_pass("2", mix("spatial_mid", depth_pass("", mix("spatial_pre", x))))
    lines = F.pad(x.flatten(2).permute(2, 1, 0), (2, 2), mode="replicate")
    x = x + layer(F.conv1d, "temporal_conv.conv", lines, groups=x.shape[1]).permute(2, 1, 0).reshape(x.shape)
    x = latent = mix("spatial_post", x)
    for index, slope in (0, 0.2), (2, 0.2), (4, 0.2 if photon else 0.0):
        x = F.leaky_relu(layer(F.conv_transpose2d, f"decoder.{index}", x, 2, 1), slope)
    x = layer(F.conv2d, "decoder.6", x)
    if photon:
        return x

    hidden = F.gelu(layer(F.linear, "slice_scaler.mlp.1", latent.flatten(2).max(2).values))
    gain = layer(F.linear, "slice_scaler.mlp.5", F.gelu(layer(F.linear, "slice_scaler.mlp.3", hidden)))
    x = x * (1 + gain.tanh())[..., None, None]
    hidden = F.silu(layer(F.conv2d, "proton_output_refiner.residual.0", torch.cat([x, inputs[:, 4:8]], 1), padding=1))
    r = inputs[:, 12:16] / 0.025
    return x + layer(F.conv2d, "proton_output_refiner.residual.2", hidden) * ((-(r**2) / 2).exp() + 0.2 * r.sigmoid())


def saved(path, content):
    torch.save(content, path)
    return path


def refusal(path):
    with pytest.raises(InputError) as caught:
        import_checkpoint(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_key_table_has_the_published_counts():
    assert [len(key_table(particle)) for particle in ("photon", "proton")] == [112, 82]


@PARTICLES
@torch.no_grad()
def test_imported_bundle_computes_the_authors_network(particle, tmp_path):
    state = checkpoint(particle)
    import_weights([saved(tmp_path / "theirs.pth", state)], tmp_path)
    network = load_bundle(tmp_path / f"{particle}.safetensors", particle).model.network
    x = torch.randn(19, 8 if particle == "photon" else 16, 24, 16)
    x[:, 12:] *= 0.05  # around the Bragg gate
    expected = authors_network(state, x, energy_row=40)
    found = network(x, challenge_machine("proton").energy_mev[40])
    # Float32 rounding through 20 layers. The mean is left out, because the biases alone would explain it.
    assert (found - expected).norm() < 1e-4 * (expected - expected.mean((0, 2, 3), keepdim=True)).norm()


def test_command_imports_both_forms_with_the_published_settings(tmp_path):
    flat = saved(tmp_path / "a.pth", checkpoint("proton"))
    wrapped = saved(tmp_path / "b.pth", {"epoch": 3, "model_state_dict": checkpoint("photon")})
    command = [sys.executable, "-m", "beam3r", "import-weights", flat, wrapped, "-o", tmp_path / "new"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["photon.safetensors", "proton.safetensors"]
    for particle, source, scale_gy, nodes in [
        ("photon", wrapped, 1.17949e-4, (768, 400, 200)),
        ("proton", flat, 1.7444121185690165e-3, (1024, 256, 48)),
    ]:
        bundle = load_bundle(tmp_path / "new" / f"{particle}.safetensors", particle)
        assert (bundle.model.config.dose_scale_gy, bundle.model.config.lattice.nodes) == (scale_gy, nodes)
        digest = hashlib.sha256(source.read_bytes()).hexdigest()
        assert bundle.provenance == [{"imported_from": source.name, "sha256": digest}]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("blocks2.1.core.D", None, "missing; the published proton network has it"),
        ("prefix_enc", None, "missing"),
        ("bwd_gate", torch.zeros(1), "not part of the published proton network"),
        ("prefix_enc", torch.zeros(4, 96), "expected shape (1, 4, 96, 1, 1), got (4, 96)"),
        ("decoder.0.weight", torch.zeros(48, 96, 4, 4), "expected shape (96, 48, 4, 4), got (48, 96, 4, 4)"),
        ("decoder.6.bias", torch.full((4,), torch.nan), "the values are not all finite"),
        ("decoder.6.bias", torch.arange(4), "expected a floating-point tensor, got torch.int64"),
        ("decoder.6.bias", [0.0] * 4, "expected a floating-point tensor, got list"),
    ],
)
def test_wrong_tensor_is_refused_by_its_key(tmp_path, key, value, cause):
    state = {name: tensor for name, tensor in (checkpoint("proton") | {key: value}).items() if tensor is not None}
    assert f"{key}: {cause}" in refusal(saved(tmp_path / "theirs.pth", state))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"GENERATOR_MODEL_STATE": {"out.conv.conv.bias": torch.zeros(1)}}, "not one of the published dose"),
        ({"model_state_dict": [1]}, "expected a state dict"),
        (torch.zeros(3), "expected a state dict"),
        ({"bwd_gate": Fraction(1, 2)}, "not a PyTorch checkpoint of plain tensors"),
    ],
)
def test_other_checkpoints_are_refused(tmp_path, content, cause):
    assert cause in refusal(saved(tmp_path / "other.pth", content))


def test_missing_truncated_and_foreign_files_are_refused(tmp_path):
    path = tmp_path / "theirs.pth"
    assert "no such file" in refusal(path)
    whole = saved(path, checkpoint("proton")).read_bytes()
    for content in whole[: len(whole) // 2], b"", b"<html>Not Found</html>":
        path.write_bytes(content)
        assert "not a PyTorch checkpoint" in refusal(path)


def test_refusal_leaves_no_output_and_keeps_an_existing_bundle(tmp_path):
    good, output = saved(tmp_path / "good.pth", checkpoint("proton")), tmp_path / "new"
    for second, cause in (tmp_path / "absent.pth", "no such file"), (good, "holds proton weights, as"):
        with pytest.raises(InputError, match=cause):
            import_weights([good, second], output)
        assert not output.exists()
    (tmp_path / "proton.safetensors").write_text("older")
    with pytest.raises(InputError, match=r"proton\.safetensors: importing would overwrite it"):
        import_weights([good], tmp_path)
    assert (tmp_path / "proton.safetensors").read_text() == "older"
