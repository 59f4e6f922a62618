"""Settings that are right alone and wrong together."""

import pytest

from exserve.config import AppConfig, ModelConfig
from exserve.errors import ConfigError

SPLIT = {"gpus_per_replica": 2}
SHARDED = {"tensor_parallel": 2}
ADAPTED = {"adapters": {"sql": "org/sql"}}
EXACT = {"deterministic": True}


@pytest.mark.parametrize(
    ("settings", "cause", "cure"),
    [
        ({**SPLIT, "runner": "native"}, "uses one GPU", "set runner to exllamav2"),
        ({**SPLIT, "device": "cpu"}, "device is cpu", "set device to cuda"),
        ({**SPLIT, "ray_actor_options": {"num_gpus": 1}}, "num_gpus is 1", "remove num_gpus"),
        ({"runner": "exllamav2", "device": "cpu"}, "needs a GPU", "runner to auto"),
        ({"cache_bits": 4, "attention": "flash-attn"}, "quantized cache", "attention to auto"),
        ({**ADAPTED, "runner": "exllamav2"}, "need the native runner", "remove runner"),
        ({**ADAPTED, **SPLIT}, "split a model by layer", "gpus_per_replica"),
        ({**SHARDED, **SPLIT}, "splits by layer", "remove gpus_per_replica"),
        ({**SHARDED, "runner": "transformers"}, "does not shard", "runner to auto"),
        ({**SHARDED, "matmul": "exllamav2"}, "takes no shards", "matmul to auto"),
        ({**SHARDED, "ray_actor_options": {"num_gpus": 1}}, "num_gpus is 1", "remove num_gpus"),
        ({**EXACT, **SHARDED}, "depend on the batch", "remove tensor_parallel or deterministic"),
        ({**EXACT, **SPLIT}, "depend on the batch", "remove gpus_per_replica"),
        ({**EXACT, "runner": "transformers"}, "runner is transformers", "remove runner"),
        ({**EXACT, "matmul": "exllamav2"}, "matmul is exllamav2", "remove matmul"),
        ({**EXACT, "attention": "flash-attn"}, "attention is flash-attn", "remove attention"),
        ({**EXACT, "activation_bits": 8}, "activation_bits is 8", "remove activation_bits"),
    ],
)
def test_a_conflict_has_a_cause_and_a_cure(settings, cause, cure):
    with pytest.raises(ConfigError, match=rf"^models\.m: .*{cause}.*; .*{cure}"):
        AppConfig.parse({"models": {"m": {"model": "m", **settings}}})


@pytest.mark.parametrize(
    ("settings", "needs_gpu"),
    [
        ({**SPLIT, "ray_actor_options": {"num_gpus": "2"}}, True),
        ({"runner": "exllamav2", "cache_bits": 4}, True),
        ({"ray_actor_options": {"accelerator_type": "L4"}}, True),
        ({"ray_actor_options": {"accelerator_type": "L4"}, "device": "cpu"}, False),
        ({"cache_bits": "FP16", "attention": "flash-attn", "device": "cuda"}, True),
        ({**ADAPTED, "cache_bits": 8}, False),
    ],
)
def test_settings_that_agree(settings, needs_gpu):
    assert ModelConfig.parse({"model": "m", **settings}).needs_gpu == needs_gpu


@pytest.mark.parametrize(
    ("adapter", "holder"), [("a", "models.a"), ("b", "models.b"), ("sql", "models.a.adapters.sql")]
)
def test_an_adapter_s_name_is_its_own(adapter, holder):
    models = {"a": {"model": "m", **ADAPTED}, "b": {"model": "m", "adapters": {adapter: "org/x"}}}
    with pytest.raises(ConfigError, match=f"^models.b.adapters.{adapter} has the .* as {holder},"):
        AppConfig.parse({"models": models})


def test_a_split_asks_ray_for_its_gpus():
    from exserve import ModelReplica
    from exserve.deployments.app import gpu_share

    config = ModelConfig(model="m", **SPLIT)
    assert gpu_share(config, has_gpus=False) == 2
    assert ModelReplica.bind(config)._bound_deployment.ray_actor_options["num_gpus"] == 2
