"""Tiny random models that take images, pictures for them, and a comparison with transformers."""

import asyncio
import base64
import importlib
import io
import json
import re
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForImageTextToText

from exserve import Request
from exserve.config import ModelConfig
from exserve.engine.checkpoint.checkpoint import Checkpoint
from exserve.engine.frontend.images import open_images
from exserve.engine.frontend.inputs import InputProcessor
from exserve.engine.loading import load_engine_core
from exserve.engine.text.tokenizer import ModelTokenizer
from exserve.engine.vision.base import NoVisionError
from tests.engine.driving import run
from tests.engine.families.models import randomized, settings_of

SPECIAL = [
    *("<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>", "[IMG]", "[IMG_BREAK]", "[IMG_END]"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
]
ID = SPECIAL.index

_SIZES = {"vocab_size": 320, "max_position_embeddings": 1024}
_TEXT = _SIZES | {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 3}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TOWER = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "patch_size": 4}
_TOWER |= {"num_attention_heads": 2}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 24, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 128, "patch_size": 4}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_QWEN_IDS = {"image_token_id": ID("<|image_pad|>"), "vision_start_token_id": ID("<|vision_start|>")}
_QWEN = (
    "qwen2_vl.Qwen2VL",
    {"patch_size": 4, "min_pixels": 256, "max_pixels": 4096},
    "<|vision_start|><|image_pad|><|vision_end|>",
)
_GEMMA4 = (
    "gemma4.Gemma4",
    {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    "<|image|>",
)
_GEMMA4_REST = {
    "vision_config": _TOWER
    | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 160}
    | {"pooling_kernel_size": 2, "standardize": True},
    "image_token_id": ID("<|image|>"),
}


def _mrope(sections, **others):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {"rope_parameters": rope | others}


_DELTA_NET = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
_DELTA_NET |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}

FAMILIES = {
    "idefics3": (
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"image_size": 16},
            "scale_factor": 2,
            "image_token_id": ID("<image>"),
            "pad_token_id": 0,
        },
        "idefics3.Idefics3",
        {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        "<image>",
    ),
    "qwen2_5_vl": (
        {
            "text_config": _TEXT | _mrope([8, 12, 12]),
            "vision_config": _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
            **_QWEN_IDS,
        },
        *_QWEN,
    ),
    "qwen3_vl": (
        {
            "text_config": _TEXT | _mrope([12, 10, 10]),
            "vision_config": _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
            **_QWEN_IDS,
        },
        *_QWEN,
    ),
    "qwen3_5": (
        {
            "text_config": _TEXT | _DELTA_NET | _mrope([6, 6, 4], partial_rotary_factor=0.5),
            "vision_config": _QWEN3_TOWER,
            **_QWEN_IDS,
        },
        *_QWEN,
    ),
    "gemma3": (
        {
            "text_config": _TEXT
            | {"sliding_window": 20, "query_pre_attn_scalar": 256}
            | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
            "vision_config": _TOWER | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            "image_token_index": ID("<image_soft_token>"),
        },
        "gemma3.Gemma3",
        {"size": {"height": 48, "width": 48}},
        "<start_of_image>",
    ),
    "gemma4": (
        _GEMMA4_REST
        | {
            "text_config": settings_of("gemma4")
            | _SIZES
            | {"use_bidirectional_attention": "vision", "num_hidden_layers": 3}
            | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
        },
        *_GEMMA4,
    ),
    "gemma4/e": (
        _GEMMA4_REST
        | {"text_config": settings_of("gemma4_e") | _SIZES | {"vocab_size_per_layer_input": 320}},
        *_GEMMA4,
    ),
    "mistral3": (
        {
            "text_config": _TEXT | {"model_type": "mistral"},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 64},
            "image_token_index": ID("[IMG]"),
        },
        "pixtral.Pixtral",
        {"size": {"longest_edge": 64}, "patch_size": 4},
        "[IMG]",
    ),
}
"""The config, the image processor and its settings, and what the template writes for an image."""


def _like(name, **changes):
    config, *rest = FAMILIES[name]
    return config | {key: config[key] | own for key, own in changes.items()}, *rest


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES |= {
    "smolvlm": _like("idefics3"),
    "qwen2_vl": _like("qwen2_5_vl", vision_config={"embed_dim": 32, "hidden_size": 128}),
    "qwen3_vl_moe": _like("qwen3_vl", text_config=_EXPERTS),
    "qwen3_5_moe": _like("qwen3_5", text_config=_EXPERTS | {"shared_expert_intermediate_size": 32}),
}

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
    "</s>{% endfor %}<s>assistant:"
)


def write_model(name, folder):
    """Returns transformers' model."""
    config, _, settings, written = FAMILIES[name]
    model = randomized(AutoModelForImageTextToText, config | {"model_type": name.split("/")[0]})
    model.save_pretrained(folder)
    _as_published(name, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    text = {"eos_token": "</s>", "chat_template": TEMPLATE.replace("IMAGE", written)}
    (folder / "tokenizer_config.json").write_text(json.dumps(text))
    return model


def _as_published(name, folder):
    """These were published by transformers 4: a flat config, and a tower within a tower."""
    if name.startswith("qwen2"):
        saved = json.loads((folder / "config.json").read_text())
        flat = saved.pop("text_config") | saved
        rope = flat.pop("rope_parameters")
        scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        flat |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
        (folder / "config.json").write_text(json.dumps(flat))
    if name == "gemma3":
        tensors = load((path := folder / "model.safetensors").read_bytes())
        inner = partial(re.sub, r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.")
        save_file({inner(key): each for key, each in tensors.items()}, path)


def image_processor(name):
    package, prefix = FAMILIES[name][1].split(".")
    module = importlib.import_module(
        f"transformers.models.{package}.image_processing_pil_{package}"
    )
    return getattr(module, f"{prefix}ImageProcessorPil")(**FAMILIES[name][2])


def picture(width, height, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def url_of(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def says(*parts, role="user"):
    """Each part is a text, a picture or a file's bytes."""
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": url_of(each)}}
        for each in parts
    ]
    return {"role": role, "content": content}


class Bench:
    """What a replica does before it sends a request, and an engine core in this process."""

    def __init__(self, folder, **settings):
        defaults = {"device": "cpu", "cache_tokens": 4096, "chunk_size": 32, "max_batch_size": 8}
        self.config = config = ModelConfig(model=str(folder), **defaults | settings)
        self.checkpoint = Checkpoint.open(folder)
        self.tokenizer = ModelTokenizer(folder, chat_template=config.chat_template)
        with suppress(NoVisionError):
            self.images = open_images(self.checkpoint, self.tokenizer, config)
        self._inputs = InputProcessor(self.tokenizer, self.checkpoint, config, 1024)

    def load(self, **options):
        vocabulary = self.tokenizer.vocabulary
        self.core = load_engine_core(self.checkpoint, self.config, vocabulary, **options)
        assert self.core.why_no_images is None
        return self

    def process(self, *messages, **fields):
        usual = {"max_tokens": 6, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        request = Request.parse({"messages": messages} | usual | fields)
        return self._inputs.process(asyncio.run(self.images.check(request, "", request.cache_salt)))

    def request(self, *messages, **fields):
        return self.process(*messages, **fields).sequences[0]

    def run(self, *requests):
        results = run(self.core, *requests)
        assert [each.error for each in results] == [None] * len(results)
        return results


@torch.inference_mode()
def logprob_errors(name, model, request, result, pictures):
    """transformers sees the whole sequence and all its images in one forward pass."""
    token_ids = torch.tensor([[*request.prompt_ids, *result.token_ids]])
    options = {"patch_size": 8} if name == "mistral3" else {}
    inputs = dict(image_processor(name)(images=pictures, return_tensors="pt", **options))
    for unused in "num_crops", "num_soft_tokens_per_image":
        inputs.pop(unused, None)
    is_image = token_ids == model.config.image_token_id
    if name.startswith(("qwen", "gemma")):
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = is_image.int()
    logits = model(input_ids=token_ids, **inputs).logits[0, len(request.prompt_ids) - 1 : -1]
    logprobs = logits[:, : len(SPECIAL) + 257].log_softmax(-1)
    assert logprobs.std() > 0.5, "the model is too flat to show a fault"
    expected = logprobs.gather(1, torch.tensor(result.token_ids)[:, None])[:, 0]
    return (torch.tensor([each.logprob for each in result.logprobs]) - expected).abs()
