"""The settings of one served model."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from exserve.config.base import Config
from exserve.config.defaults import RequestDefaults
from exserve.config.messages import KeysOf
from exserve.config.scaling import ModelScaling
from exserve.config.values import (
    AS_CACHE_BITS,
    AS_COUNT,
    AS_DTYPE,
    AS_INTEGER,
    AS_MEMORY,
    AS_NUMBER,
    AS_QUANTIZE,
    AS_SWITCH,
    Bytes,
    Count,
    File,
    FileOrJinja,
    FolderOrHubId,
    Integer,
    MemorySize,
    Name,
    Number,
    Seconds,
    Share,
)

MAX_DRAFT_TOKENS = 32
DEFAULT_DRAFT_TOKENS = {"ngram": 15, "draft_model": 5, "head": 3}

_INT_IF_WHOLE = AfterValidator(lambda amount: int(amount) if amount.is_integer() else amount)
Amount = Annotated[float, Field(ge=0), AS_NUMBER, _INT_IF_WHOLE]


class _ActorOptions(Config):
    """The options that Serve allows a replica. Ray checks what is inside the last three."""

    num_cpus: Amount | None = None
    num_gpus: Amount | None = None
    memory: Annotated[float, Field(ge=0), AS_MEMORY, _INT_IF_WHOLE] | None = None
    accelerator_type: Name | None = None
    resources: dict[str, Amount] | None = None
    runtime_env: Any = None
    label_selector: Any = None
    fallback_strategy: Any = None


def _check_actor_options(options: Any) -> dict[str, Any]:
    return {key: value for key, value in _ActorOptions.model_validate(options) if value is not None}


ActorOptions = Annotated[
    dict[str, Any], BeforeValidator(_check_actor_options), KeysOf(_ActorOptions)
]


_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?", re.ASCII)


def _check_host(host: str) -> str:
    if not (found := _HOST.fullmatch(host.strip())) or not 0 < int(found[2] or 1) < 2**16:
        raise ValueError("expected a host, such as images.example.com or 10.0.0.5:9000")
    return found[0].lower()


Hosts = Annotated[
    tuple[Annotated[str, AfterValidator(_check_host)], ...],
    BeforeValidator(lambda hosts: hosts.split(",") if isinstance(hosts, str) else hosts),
]


class RequestLimits(Config):
    """What one replica accepts, from HTTP and Python callers alike."""

    max_n: Count = 128
    max_stop_strings: Count = 64
    max_stop_length: Count = 1024
    max_banned_strings: Count = 256
    """Each may be as long as a stop string."""
    max_grammar_length: Count = 2**18
    """The most characters in a JSON schema, a regex, a grammar or a list of choices."""
    max_top_logprobs: Count = 20
    max_logprobs: Count = 2**18
    """In one reply: its tokens, times one more than the likeliest tokens of each."""
    max_logprobs_at_once: Count = 2**16
    """In a message that cannot be split: a prompt's, or the answer of a replica's `generate`."""
    max_echo_tokens: Count = 2**22
    """The prompt tokens that one reply reports, counted for each choice."""
    max_inputs: Count = 2048
    """The texts of one request to embed, or its documents to rerank."""
    max_input_tokens: Count = 2**20
    max_images: Count = 100
    max_image_bytes: Bytes = 32 * 2**20
    """Of all the image files in a request."""
    max_image_pixels: Count = 2**26
    """Of each image, before the model's processor resizes it."""
    max_decoded_pixels: Count = 2**24
    """A JPEG with more is decoded at a reduced scale, and any other file is refused."""
    max_waiting_requests: Count = 1024


class NamedEmbedding(Config):
    """Prompt embeddings that requests use by name."""

    file: File | None = None
    """A safetensors file with one `[tokens, hidden size]` tensor."""
    text: Name | None = None
    """Text, for the model's own embeddings of its tokens."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.file is None) == (self.text is None):
            raise ValueError("give either file or text")
        return self


class SpeculationConfig(Config):
    """Speculative decoding: draft several tokens, and verify them all in one step."""

    method: Literal["auto", "ngram", "draft_model", "mtp", "eagle3"] = "auto"
    """`auto` is whatever `draft_model` names, and else n-gram lookup."""
    draft_model: FolderOrHubId | None = None
    """A small model with the same tokenizer, or an EAGLE-3 head that was trained for the model."""
    max_draft_tokens: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS), AS_INTEGER] | None = None
    max_batch_size: Count = 8
    """With more sequences than this, no tokens are drafted."""
    draft_cache_tokens: Count = 32768
    quantize_head: bool = True
    """Beside a quantized model, a draft head's plain matrices are rounded to 4 bits at load."""

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method in ("draft_model", "eagle3") and not self.draft_model:
            raise ValueError(f"method is {self.method}, but no draft_model is named; add one")
        if self.method in ("ngram", "mtp") and self.draft_model:
            raise ValueError(f"method is {self.method}, which takes no draft_model; remove one")
        return self


class ModelConfig(ModelScaling):
    """One served model. A size left at `None` is chosen to suit the model and the device."""

    model: FolderOrHubId
    """A folder, or a hub id with an optional `@revision`."""
    ray_actor_options: ActorOptions = Field(default_factory=dict)
    routing: Literal["prefix", "default"] = "prefix"
    """Prefix-aware routing to the replica that has the prompt cached, or Serve's own router."""

    adapters: dict[Name, FolderOrHubId] = Field(default_factory=dict)
    """LoRA adapters, each a PEFT folder or a hub id, by the name that requests use."""
    max_loras: Annotated[int, Field(ge=1, le=256), AS_INTEGER] | None = None
    """The slots for adapters on the device, and so the most different ones in a batch."""
    max_lora_rank: Annotated[int, Field(ge=1, le=1024), AS_INTEGER] | None = None

    task: Literal["auto", "embed"] = "auto"
    """`embed` makes a decoder without pooling files embed, by its last token, and not generate."""
    runner: Literal["auto", "native", "transformers", "exllamav2"] = "auto"
    """Whose modules compute the model: ours where they know its architecture, or a library's."""
    gpus_per_replica: Integer = 1
    """More than one splits the model's layers over them, on the exllamav2 runner."""
    tensor_parallel: Integer = 1
    """More than one shards every layer over that many GPUs of a node, on the native runner."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16"], AS_DTYPE] = "auto"
    quantize: Annotated[Literal["fp8", "int8", "int4"] | None, AS_QUANTIZE] = None
    """Quantize a plain model's weights as they are loaded."""
    activation_bits: Annotated[Literal[8, 16] | None, AS_INTEGER] = None
    """What quantized matrices multiply by. By default, 8 bits only if the checkpoint says so."""
    deterministic: bool = False
    """Logits that do not depend on the batch, the chunking, the prefix cache or speculation."""
    matmul: Literal["auto", "triton", "exllamav2"] = "auto"
    """Whose kernels multiply EXL2 matrices on a GPU."""
    attention: Literal["auto", "triton", "flash-attn"] = "auto"
    memory_fraction: Share | None = None
    """The share of the device's memory that the replica may fill, weights included."""
    cache_tokens: Count | None = None
    cache_bits: Annotated[Literal[4, 8] | None, AS_CACHE_BITS] = None
    """Quantize the KV cache, so that the same memory holds more tokens."""
    host_cache: MemorySize = None
    """The bytes of host memory in which each replica keeps the pages that its KV cache evicts."""
    max_seq_len: Annotated[int, Field(ge=2), AS_COUNT] | None = None
    max_batch_size: Count | None = None
    chunk_size: Count | None = None
    """Chunked prefill: the most prompt tokens in one step."""
    speculation: Annotated[SpeculationConfig | None, AS_SWITCH] = None

    vision: bool = True
    """Whether a model that has a vision tower loads it, and takes images."""
    allowed_media_domains: Hosts = ()
    """The only hosts from which an image is fetched by its URL."""
    mm_processor_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Settings of transformers' image processor, in place of the model's own."""
    encoder_cache_bytes: Bytes = 2 * 2**30
    """Host memory for the embeddings of the latest images."""

    generation_config: bool = True
    """Whether the model's `generation_config.json` gives the sampling defaults."""
    defaults: RequestDefaults = Field(default_factory=dict)
    """Values for the fields that a request leaves out. They override the model's own."""
    chat_template: FileOrJinja | None = None
    """Jinja text, or the path of a file that holds it, in place of the model's own."""
    tool_dialect: Literal[
        "auto",
        "hermes",
        "llama3",
        "mistral",
        "ministral",
        "qwen3_xml",
        "glm",
        "pythonic",
        "lfm2",
        "gemma4",
        "harmony",
    ] = "auto"
    """How the model writes tool calls, in place of what its chat template shows."""
    allow_control_tokens: bool = False
    """Whether a special token typed in a user or tool message is encoded as one, or as text."""
    embeddings: dict[str, NamedEmbedding] = Field(default_factory=dict)
    reply_reserve: Count = 512
    """What truncation leaves for a reply without `max_tokens`; half the context at most."""

    max_chunks_per_s: Number = 2000
    """The replica's budget of stream messages; past it, chunks grow instead."""
    stall_timeout_s: Seconds = 60
    """An engine that finishes no step for this long is frozen."""
    limits: RequestLimits = RequestLimits()

    @property
    def needs_gpu(self) -> bool:
        """Whether a replica must wait for a GPU, rather than run on the CPU where there is none."""
        if self.device != "auto":
            return self.device == "cuda"
        return self._on_exllamav2 or "accelerator_type" in self.ray_actor_options

    @property
    def has_lora_slots(self) -> bool:
        """Whether a replica starts with slots for adapters."""
        return bool(self.adapters or self.max_loras or self.max_lora_rank)

    @property
    def uses_mtp(self) -> bool:
        """Whether the checkpoint's multi-token prediction head is loaded, to draft tokens."""
        return self.speculation is not None and self.speculation.method == "mtp"

    @property
    def num_gpus(self) -> int:
        """What a replica takes where it runs on GPUs, unless it shares one."""
        return max(self.gpus_per_replica, self.tensor_parallel)

    @property
    def _on_exllamav2(self) -> bool:
        return self.runner == "exllamav2" or self.gpus_per_replica > 1

    @model_validator(mode="after")
    def _check_tensor_parallel(self) -> Self:
        if self.tensor_parallel == 1:
            return self
        cause = f"tensor_parallel is {self.tensor_parallel}, but"
        if self.gpus_per_replica > 1:
            raise ValueError(f"{cause} gpus_per_replica splits by layer; remove gpus_per_replica")
        if self.runner not in ("auto", "native"):
            raise ValueError(f"{cause} the {self.runner} runner does not shard; set runner to auto")
        if self.matmul == "exllamav2":
            raise ValueError(f"{cause} exllamav2's matmul takes no shards; set matmul to auto")
        num_gpus = self.ray_actor_options.get("num_gpus", 0)
        if num_gpus not in (0, self.tensor_parallel):
            raise ValueError(f"{cause} ray_actor_options.num_gpus is {num_gpus:g}; remove num_gpus")
        return self

    @model_validator(mode="after")
    def _check_split(self) -> Self:
        if self.gpus_per_replica == 1:
            return self
        cause = f"gpus_per_replica is {self.gpus_per_replica}, but"
        if self.runner in ("native", "transformers"):
            raise ValueError(
                f"{cause} the {self.runner} runner uses one GPU; set runner to exllamav2"
            )
        if self.device == "cpu":
            raise ValueError(f"{cause} device is cpu; set device to cuda, or gpus_per_replica to 1")
        num_gpus = self.ray_actor_options.get("num_gpus", self.gpus_per_replica)
        if num_gpus != self.gpus_per_replica:
            raise ValueError(f"{cause} ray_actor_options.num_gpus is {num_gpus:g}; remove num_gpus")
        return self

    @model_validator(mode="after")
    def _check_runner(self) -> Self:
        if self.runner == "exllamav2" and self.device == "cpu":
            raise ValueError(
                "the exllamav2 runner needs a GPU, but device is cpu; "
                "set device to cuda, or runner to auto"
            )
        if self.quantize and self._on_exllamav2:
            raise ValueError(
                "quantize does not work on the exllamav2 runner; "
                "remove runner and gpus_per_replica, or use an EXL2 model"
            )
        if self.has_lora_slots and (self._on_exllamav2 or self.runner == "transformers"):
            raise ValueError(
                "adapters need the native runner, which does not split a model by layer; "
                "remove runner and gpus_per_replica, or merge the adapter into the model"
            )
        return self

    @model_validator(mode="after")
    def _check_activation_bits(self) -> Self:
        if self.activation_bits != 8:
            return self
        if self._on_exllamav2 or self.matmul == "exllamav2":
            raise ValueError(
                "activation_bits is 8, but exllamav2 multiplies in 16 bits; "
                "remove runner, matmul and gpus_per_replica, or remove activation_bits"
            )
        return self

    @model_validator(mode="after")
    def _check_mtp(self) -> Self:
        if self.uses_mtp and (self.num_gpus > 1 or self.runner not in ("auto", "native")):
            raise ValueError(
                "an MTP head needs the native runner, on one GPU; remove runner, "
                "tensor_parallel and gpus_per_replica, or choose another speculation method"
            )
        return self

    @model_validator(mode="after")
    def _check_deterministic(self) -> Self:
        conflicts = {
            "tensor_parallel": self.tensor_parallel > 1,
            "gpus_per_replica": self.gpus_per_replica > 1,
            "runner": self.runner not in ("auto", "native"),
            "matmul": self.matmul == "exllamav2",
            "attention": self.attention == "flash-attn",
            "activation_bits": self.activation_bits == 8,
        }
        for name, conflicts_with_it in conflicts.items():
            if self.deterministic and conflicts_with_it:
                raise ValueError(
                    f"{name} is {getattr(self, name)}, whose results depend on the batch; "
                    f"remove {name} or deterministic"
                )
        return self

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        if self.cache_bits and self.attention == "flash-attn":
            raise ValueError(
                "flash-attn cannot read a quantized cache; "
                "set attention to auto, or remove cache_bits"
            )
        return self
