"""The files in data/ were computed in float32 with the module and reference recurrence of mamba-ssm 2.3.2.post1."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import softplus

from beam3r.errors import InputError
from beam3r.nets.mamba3 import Mamba3


def load_reference(d_model, d_state, headdim, chunk_size=16):
    tensors = load_file(Path(__file__).parent / "data" / f"d{d_model}_state{d_state}_head{headdim}.safetensors")
    block = Mamba3(d_model, d_state, headdim, chunk_size)
    block.load_state_dict({key.removeprefix("state."): tensors[key] for key in tensors if key.startswith("state.")})
    return block, tensors


def relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("chunk_size", [16, 64])
@pytest.mark.parametrize("sizes", [(32, 16, 16), (96, 128, 64)])
def test_output_and_gradient_match_mamba_ssm(sizes, chunk_size):
    block, tensors = load_reference(*sizes, chunk_size)
    tokens = tensors["input"].requires_grad_()
    output = block(tokens)
    output.backward(tensors["output_grad"])
    assert relative_error(output, tensors["output"]) < 1e-5
    assert relative_error(tokens.grad, tensors["input_grad"]) < 1e-5


@pytest.mark.parametrize("length", [1, 2, 16, 33])
def test_a_prefix_gives_the_start_of_the_output(length):
    block, tensors = load_reference(32, 16, 16)
    assert relative_error(block(tensors["input"][:, :length]), tensors["output"][:, :length]) < 1e-5


def test_bfloat16_autocast_keeps_step_decay_and_angles_in_float32():
    block, tensors = load_reference(32, 16, 16)
    tokens = tensors["input"].requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        inputs, output = block.project(tokens), block(tokens)
    output.backward(tensors["output_grad"])
    assert inputs.step.dtype == inputs.log_decay.dtype == inputs.turn.dtype == torch.float32
    assert output.dtype == torch.bfloat16
    # A few roundings to eight bits, of 0.4 % each.
    assert relative_error(output, tensors["output"]) < 0.03
    assert relative_error(tokens.grad, tensors["input_grad"]) < 0.03


@pytest.mark.parametrize(("d_model", "count"), [(128, 137_992), (96, 84_838)])
def test_published_sizes_have_the_published_parameter_counts(d_model, count):
    assert sum(parameter.numel() for parameter in Mamba3(d_model).parameters()) == count


def test_initial_values():
    torch.manual_seed(0)
    state = Mamba3(128, d_state=16, headdim=1).state_dict()
    for name in ("B_bias", "C_bias", "B_norm.weight", "C_norm.weight", "D"):
        assert (state[name] == 1).all(), name
    decades = softplus(state["dt_bias"]).log10()
    assert decades.quantile(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx([-3, -2, -1], abs=0.15)


@pytest.mark.parametrize("options", [{"headdim": 36}, {"d_state": 2}, {"chunk_size": 0}])
def test_impossible_sizes_are_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Mamba3(64, **options)
