"""A metrics aggregator that keeps the clients' metrics on the clients."""

import collections
from typing import Any

import tensorflow_federated as tff


def no_client_metrics(finalizers: Any, unfinalized_type: Any = None) -> tff.Computation:
    """Pass as `metrics_aggregator`. TFF's default sums loss and example counts in the clear."""
    del finalizers, unfinalized_type

    @tff.federated_computation
    def aggregate(client_metrics: tff.Value) -> tff.Value:
        del client_metrics
        return tff.federated_value(collections.OrderedDict(), tff.SERVER)

    return aggregate
