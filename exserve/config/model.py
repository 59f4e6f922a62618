"""The settings of one served model."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from exserve.config.base import Config
from exserve.config.scaling import ModelScaling


class RequestLimits(Config):
    """What one replica accepts, from HTTP and Python callers alike."""

    max_n: PositiveInt = 128
    max_stop_strings: PositiveInt = 64
    max_stop_length: PositiveInt = 1024
    max_banned_strings: PositiveInt = 256
    """Each may be as long as a stop string."""
    max_grammar_length: PositiveInt = 2**18
    """The most characters in a JSON schema, a regex, a grammar or a list of choices."""
    max_top_logprobs: PositiveInt = 20
    max_waiting_requests: PositiveInt = 1024


class NamedEmbedding(Config):
    """Prompt embeddings that requests use by name."""

    file: Annotated[str, Field(min_length=1)] | None = None
    """A safetensors file with one `[tokens, hidden size]` tensor."""
    text: Annotated[str, Field(min_length=1)] | None = None
    """Text, for the model's own embeddings of its tokens."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.file is None) == (self.text is None):
            raise ValueError("give either file or text")
        return self


class SpeculationConfig(Config):
    """Guess several tokens, and check them all in one step."""

    draft_model: Annotated[str, Field(min_length=1)] | None = None
    """A small model with the same tokenizer. Without one, guesses are copied from the context."""
    max_draft_tokens: Annotated[int, Field(ge=1, le=32)] | None = None
    max_batch_size: PositiveInt = 8
    """With more sequences than this, nothing is guessed."""
    draft_cache_tokens: PositiveInt = 32768


class ModelConfig(ModelScaling):
    """One served model. A size left at `None` is chosen to suit the model and the device."""

    model: Annotated[str, Field(min_length=1)]
    """A folder, or a hub id with an optional `@revision`."""
    ray_actor_options: dict[str, Any] = Field(default_factory=dict)
    routing: Literal["prefix", "default"] = "prefix"
    """Whether a prompt goes to the replica that has it cached, or where Serve's router says."""

    adapters: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """LoRA adapters, each a PEFT folder or a hub id, by the name that requests use."""

    runner: Literal["auto", "native", "exllamav2"] = "auto"
    """Whose modules compute the model: ours where they know its architecture, or ExLlamaV2's."""
    gpus_per_replica: PositiveInt = 1
    """More than one splits the model's layers over them, on the exllamav2 runner."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    matmul: Literal["auto", "triton", "exllamav2"] = "auto"
    """Whose kernels multiply EXL2 matrices on a GPU."""
    attention: Literal["auto", "triton", "flash-attn"] = "auto"
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the device's memory that the replica may fill, weights included."""
    cache_tokens: PositiveInt | None = None
    cache_bits: Literal[4, 8] | None = None
    """Quantize cached keys and values, so that the same memory holds more tokens."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    max_batch_size: PositiveInt | None = None
    chunk_size: PositiveInt | None = None
    """The most prompt tokens in one step."""
    speculation: SpeculationConfig | None = None

    chat_template: str | None = None
    """Jinja text, or the path of a file that holds it, in place of the model's own."""
    allow_control_tokens: bool = False
    """Whether a control token typed in a user or tool message counts as one."""
    embeddings: dict[str, NamedEmbedding] = Field(default_factory=dict)
    reply_reserve: PositiveInt = 512
    """What truncation leaves for a reply without `max_tokens`; half the context at most."""

    max_chunks_per_s: PositiveFloat = 2000
    """The replica's budget of stream messages; past it, chunks grow instead."""
    stall_timeout_s: PositiveFloat = 60
    """An engine that finishes no step for this long is frozen."""
    limits: RequestLimits = RequestLimits()
