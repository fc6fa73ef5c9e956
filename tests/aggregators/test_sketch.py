import numpy as np
import pytest
import tensorflow_federated as tff

import sketch_agg
from sketch_agg.runtime.context import ExecutionContext


@pytest.mark.parametrize("weighted", [False, True])
def test_recovers_a_sparse_aggregate(weighted):
    values = np.eye(2, 2000, dtype=np.float32)
    inner = tff.aggregators.MeanFactory() if weighted else tff.aggregators.SumFactory()
    factory = sketch_agg.SketchFactory(inner, decode_method="lasso", sparsity=2)
    types = [tff.TensorType(np.float32, [2000]), tff.TensorType(np.float32)]
    process = factory.create(*types[: 1 + weighted])
    with tff.framework.get_context_stack().install(ExecutionContext()):
        output = process.next(process.initialize(), *[list(values), [1.0, 3.0]][: 1 + weighted])
    expected = np.average(values, 0, [1, 3]) if weighted else values.sum(0)
    np.testing.assert_allclose(output.result, expected, atol=1e-4)
