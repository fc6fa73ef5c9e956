"""The paper's F-EMNIST network."""

import tensorflow as tf

CLASSES = 62


def build() -> tf.keras.Model:
    """1,018,174 parameters; gives logits."""
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            layers.Conv2D(32, 3, activation="relu", input_shape=(28, 28, 1)),
            layers.MaxPool2D(2),
            layers.Conv2D(64, 3, activation="relu"),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(CLASSES),
        ]
    )


def batch_loss(model: tf.keras.Model, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The model's training loss, with its two costliest elementwise steps made cheap."""
    conv1, pool, conv2, dropout1, flatten, dense, dropout2, output = model.layers
    # Bias and ReLU commute with a maximum, and after it there is a quarter as much to do.
    pooled = pool(tf.nn.conv2d(images, conv1.kernel, 1, "VALID"))
    features = flatten(conv2(tf.nn.relu(tf.nn.bias_add(pooled, conv1.bias))))
    kept = features * _keep_mask(features, dropout1.rate)
    hidden = tf.nn.relu(tf.matmul(kept, dense.kernel) / (1 - dropout1.rate) + dense.bias)
    logits = output(dropout2(hidden, training=True))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def _keep_mask(features: tf.Tensor, rate: float) -> tf.Tensor:
    """Spends one random byte on each feature, where Keras spends a float."""
    shape = [tf.shape(features)[0], features.shape[1] // 4]
    words = tf.random.get_global_generator().uniform_full_int(shape, tf.int32)
    draws = tf.reshape(tf.bitcast(words, tf.uint8), tf.shape(features))
    return tf.cast(draws >= round(256 * rate), features.dtype)
