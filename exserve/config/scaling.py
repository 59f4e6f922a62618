"""How many replicas a deployment has."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from exserve.config.base import Config
from exserve.config.values import AS_INTEGER, AS_PERCENT, Delay, Integer, Number, Seconds, Share


class _Autoscaling(Config):
    min_replicas: Annotated[int, Field(ge=0), AS_INTEGER] = 1
    max_replicas: Integer
    upscale_delay_s: Delay = 5
    """How long the load must call for more replicas before they are started."""
    downscale_delay_s: Delay = 120

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("min_replicas is more than max_replicas")
        return self


class Autoscaling(_Autoscaling):
    """A model's replicas follow the load on their engines."""

    target_load: Share = 0.7
    """How full each replica's batch or cache, whichever is fuller, is meant to be."""
    idle_timeout_s: Delay = 600
    """With `min_replicas: 0`, how long the last replica stays without a request."""


class IngressAutoscaling(_Autoscaling):
    """The ingress's replicas follow the number of open requests and sessions."""

    min_replicas: Integer = 2
    target_requests: Number = 200


class Scaling(Config):
    replicas: Integer = 1
    autoscaling: _Autoscaling | None = None
    drain_timeout_s: Seconds = 60
    """How long a replica that is being stopped may take to finish its streams."""
    max_surge_percent: Annotated[int, Field(ge=0, le=100), AS_PERCENT] = 0
    """Extra replicas that an update starts before it stops any. It waits until they find room."""

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if self.autoscaling and "replicas" in self.model_fields_set:
            raise ValueError("give either replicas or autoscaling")
        return self

    @property
    def min_replicas(self) -> int:
        return self.autoscaling.min_replicas if self.autoscaling else self.replicas

    @property
    def max_replicas(self) -> int:
        return self.autoscaling.max_replicas if self.autoscaling else self.replicas


class ModelScaling(Scaling):
    autoscaling: Autoscaling | None = None


class IngressScaling(Scaling):
    replicas: Integer = 2
    autoscaling: IngressAutoscaling | None = None
    drain_timeout_s: Seconds = 3600
    """Longer than a model's: a connection cannot move to another replica, as a stream can."""
    wake_timeout_s: Seconds = 180
    """How long a request waits for a model that has no replica, before it gets a 503."""
