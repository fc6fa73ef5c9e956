"""Trains over a grid of settings. TensorFlow is imported only in child processes."""
