import numpy as np
import pytest
import tensorflow as tf

from sketch_agg_tasks import cnn


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.02)])
def test_the_fast_loss_has_the_plain_models_gradients(precision, tolerance):
    tf.keras.utils.set_random_seed(0)
    model = cnn.build()
    assert model.count_params() == 1_018_174
    model.set_weights([weight + 0.01 for weight in model.get_weights()])
    for layer in model.layers:
        if isinstance(layer, tf.keras.layers.Dropout):
            layer.rate = 0.0
    images, labels = tf.random.stateless_uniform([5, 28, 28, 1], [0, 0]) / 10, tf.range(5)
    with tf.GradientTape(persistent=True) as tape:
        fast = cnn.batch_loss(model, images, labels, precision)
        plain = tf.keras.losses.SparseCategoricalCrossentropy(True)(labels, model(images))
    pairs = zip(*(tape.gradient(loss, model.weights) for loss in (fast, plain)), strict=True)
    for found, expected in pairs:
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


def test_the_mask_drops_a_quarter_and_is_new_each_time():
    first, second = (cnn._keep_mask(tf.ones([50, 7744]), 0.25).numpy() for _ in range(2))
    assert first.mean() == pytest.approx(0.75, abs=0.005)
    assert (first * second).mean() == pytest.approx(0.75**2, abs=0.005)
