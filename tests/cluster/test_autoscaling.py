"""The policy, Serve's options and the versions, without a cluster."""

import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest
from ray.serve._private.config import DeploymentConfig

from exserve import ConfigError, ModelReplica, ReplicaStatus
from exserve.client.cluster_status import explain_wait
from exserve.config import IngressConfig, ModelConfig
from exserve.deployments.ingress.deployment import bind_ingress
from exserve.deployments.options import (
    autoscaling_stats,
    engine_load,
    follow_load,
    pin_version,
    scaling_options,
)


def status(running=0, waiting=0, pages=0):
    zeros = {field.name: 0 for field in fields(ReplicaStatus)}
    sizes = {"max_batch_size": 100, "num_pages": 1000}
    counts = {"num_running": running, "num_waiting": waiting, "num_used_pages": pages}
    return ReplicaStatus(**zeros | sizes | counts)


def serve_config(**autoscaling):
    model = ModelConfig(model="m", autoscaling={"max_replicas": 9, **autoscaling})
    return scaling_options(model)["autoscaling_config"]


def decide(*statuses, was_called=False, queued=0, silent=0):
    samples = [autoscaling_stats(each, was_called) for each in statuses]
    context = SimpleNamespace(
        aggregated_metrics={
            name: {index: sample[name] for index, sample in enumerate(samples)}
            for name in (samples[0] if samples else [])
        },
        running_replicas=list(range(len(samples) + silent)),
        target_num_replicas=len(samples) + silent,
        total_queued_requests=queued,
        total_num_requests=1000,  # As if it had leaked.
        config=serve_config(),
    )
    return follow_load(context)[0]


@pytest.mark.parametrize(
    ("engine", "load"),
    [
        (status(), 0),
        (status(running=50, pages=100), 0.5),
        (status(running=2, pages=900), 0.9),
        (status(running=4, waiting=2, pages=10), 1.5),
        (status(running=0, waiting=500), 2),
    ],
)
def test_the_load_is_of_whatever_is_fullest(engine, load):
    assert engine_load(engine) == load


def test_replicas_are_enough_for_the_summed_load():
    assert decide(status(running=70)) == 1
    assert decide(status(running=2, pages=950)) == 2
    assert decide(status(running=100, waiting=100)) == 3
    assert decide(status(running=30), status(running=20), status(running=10)) == 1


def test_only_real_use_keeps_the_last_replica():
    assert decide(status()) == 0
    assert decide(status(running=1)) == 1
    assert decide(status(), was_called=True) == 1
    assert decide(queued=1) == 1
    assert decide() == 0


def test_nothing_changes_before_the_first_report():
    assert decide(silent=3) == 3


def test_the_policy_loads_in_a_controller_without_exserve():
    script = (
        "import pickle, sys; pickle.loads(sys.stdin.buffer.read());"
        "assert 'exserve' not in sys.modules"
    )
    policy = serve_config().policy.get_serialized_policy_def()
    subprocess.run([sys.executable, "-c", script], input=policy, check=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicas": 2, "autoscaling": {"max_replicas": 3}}, "either replicas or autoscaling"),
        ({"autoscaling": {"min_replicas": 4, "max_replicas": 3}}, "more than max_replicas"),
        ({"autoscaling": {"min_replicas": 0}}, "autoscaling.max_replicas"),
        (
            {"device": "cuda", "memory_fraction": 0.6, "ray_actor_options": {"num_gpus": 0.5}},
            "more than the replica's share",
        ),
    ],
)
def test_settings_that_conflict_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        ModelReplica.bind({"model": "m", **settings})


def test_the_ingress_cannot_sleep():
    with pytest.raises(ConfigError, match="min_replicas"):
        IngressConfig.parse({"autoscaling": {"min_replicas": 0, "max_replicas": 2}})


def version(application):
    """As the controller gets it, after Serve has assigned its own."""
    config = application._bound_deployment.options(name="copy")._deployment_config
    config.version = "Serve's"
    return DeploymentConfig.from_proto_bytes(config.to_proto_bytes()).version


def test_a_model_s_version_changes_only_with_what_its_replicas_use():
    def model(**settings):
        return version(ModelReplica.bind({"model": "m", **settings}))

    assert model() == model(replicas=3, drain_timeout_s=5) == model(autoscaling={"max_replicas": 2})
    assert len({model(), model(model="n"), model(limits={"max_n": 2})}) == 3


def test_the_ingress_s_version_ignores_its_models_and_its_keys():
    def ingress(*names, **settings):
        models = {name: ModelReplica.bind({"model": name}) for name in names}
        return version(bind_ingress(models, IngressConfig(**settings)))

    assert ingress("a") == ingress("a", replicas=5) == ingress("b", "c")
    assert ingress("a") == ingress("a", api_key="one") == ingress("a", api_key="web: two\nthree")
    assert len({ingress("a"), ingress("a", api_key_file="/k"), ingress("a", max_prompts=1)}) == 3


def test_an_ingress_that_would_ignore_a_first_key_is_replaced():
    """An ingress whose version is a hash of its settings alone does not read `requires_key`."""
    keyed = bind_ingress({"a": ModelReplica.bind({"model": "a"})}, IngressConfig(api_key="one"))
    running = pin_version(keyed._bound_deployment.options(), IngressConfig()).bind()
    assert version(keyed) != version(running)


@pytest.mark.parametrize(
    ("required", "reason"),
    [
        ({"CPU": 9, "GPU": 1}, "no free GPU"),
        ({"GPU": 0.5, "accelerator_type:H100": 0.001}, "no free GPU of type H100"),
        ({"CPU": 9}, "no free CPU"),
        ({"GPU": 0.5}, "waiting for a node to start a replica, which needs 0.5 GPU"),
    ],
)
def test_a_wait_is_explained_by_what_is_short(required, reason):
    assert explain_wait(required, {"CPU": 8, "GPU": 0.5}) == reason
