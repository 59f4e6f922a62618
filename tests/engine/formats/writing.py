"""Checkpoints that compressed-tensors quantizes and packs, and the weights that it reads back."""

import json
import shutil
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.support import edit_json

REASON = "compressed-tensors writes these checkpoints"
LINEARS = ("_proj", "_mqa", ".w1", ".w2", ".w3", "_qkv", "_z")


def scheme_of(preset, **changes):
    """One of its presets, with changes to the settings of the weights."""
    quantization = pytest.importorskip("compressed_tensors.quantization", reason=REASON)
    scheme = deepcopy(quantization.preset_name_to_scheme(preset, ["Linear"]))
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    return scheme


def calibrate(linear):
    """The minima and maxima of the weights, as llm-compressor observes them without data."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = linear.quantization_scheme.weights, linear.weight.data
    for name, parameter in linear.named_parameters():
        if name.startswith("input"):
            parameter.data.fill_("scale" in name)
    rows, columns = {
        "tensor": weight.shape,
        "channel": (1, weight.shape[1]),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    padding = 0, -weight.shape[1] % columns, 0, -len(weight) % rows
    blocks = torch.nn.functional.pad(weight, padding).unflatten(1, (-1, columns))
    blocks = blocks.unflatten(0, (-1, rows))
    global_scale = None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if hasattr(linear, name):
            getattr(linear, name).data = values.view(getattr(linear, name).shape)


def compress(weight, scheme):
    """Its tensors, and the fp32 weights that they stand for."""
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization import initialize_module_for_quantization

    linear = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    linear.weight.data = weight.float()
    initialize_module_for_quantization(linear, scheme)
    calibrate(linear)
    exact = rounded(linear)
    compress_module(linear)
    return dict(linear.state_dict()), exact


def rounded(linear):
    """In fp32. Its decompressor would round FP4's products to bfloat16."""
    from compressed_tensors.quantization import fake_quantize

    return fake_quantize(
        linear.weight.data,
        linear.weight_scale.data,
        getattr(linear, "weight_zero_point", None),
        linear.quantization_scheme.weights,
        global_scale=getattr(linear, "weight_global_scale", None),
    ).contiguous()


def compress_folder(folder, twin, schemes, respell=lambda parts: parts, declared=None):
    """In place. `schemes` goes by how a module's name ends, and `twin` gets the exact weights."""
    shutil.copytree(folder, twin)
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    exact = {name: each.float() for name, each in stored.items()}
    for name in sorted(exact):
        module = name.removesuffix(".weight")
        scheme = next((each for end, each in schemes.items() if module.endswith(end)), None)
        if scheme and module != name:
            parts, exact[name] = compress(stored.pop(name), scheme)
            stored |= {f"{module}.{part}": each for part, each in respell(parts).items()}
    for place, tensors in (folder, stored), (twin, exact):
        tensors = {name: each.contiguous() for name, each in tensors.items()}
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    groups = {str(i): json.loads(each.model_dump_json()) for i, each in enumerate(schemes.values())}
    declared = declared or {"quant_method": "compressed-tensors", "config_groups": groups}
    edit_json(folder / "config.json", quantization_config=declared)
