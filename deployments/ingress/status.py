"""The deployment's state as JSON, for /status."""

from exserve.client.overview import ModelOverview
from exserve.deployments.ingress.catalog import Overviews
from exserve.deployments.ingress.responses import Json
from exserve.status import OUTCOMES, Histogram, ReplicaStatus


def status_body(overviews: Overviews) -> Json:
    return {"models": {name: _model_body(model) for name, model in overviews.items()}}


def _model_body(model: ModelOverview) -> Json:
    replicas = model.replicas.values()
    return {
        "state": model.state,
        "reason": model.reason or None,
        "target_replicas": model.target_replicas,
        "num_waiting": sum(replica.num_waiting for replica in replicas),
        "num_running": sum(replica.num_running for replica in replicas),
        "replicas": [{"id": id_, **_replica_body(each)} for id_, each in model.replicas.items()],
    }


def _replica_body(replica: ReplicaStatus) -> Json:
    body = {**vars(replica), **vars(replica.totals), "cache_usage": replica.cache_usage}
    body["requests"] = {outcome: replica.totals.requests[outcome] for outcome in OUTCOMES}
    del body["totals"]
    return {name: value for name, value in body.items() if not isinstance(value, Histogram)}
