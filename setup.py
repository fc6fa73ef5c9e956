"""Packaging. tensorflow-federated is installed apart, with --no-deps: see the README."""

import sys
from pathlib import Path

from setuptools import find_packages, setup

if sys.version_info[:2] != (3, 11):
    sys.exit(
        "sketch-agg needs Python 3.11. Run: python3.11 -m venv .venv && . .venv/bin/activate, "
        "then install again."
    )

# What tensorflow-federated 0.87.0 imports. Its own metadata pins a jaxlib that PyPI has dropped.
TFF_REQUIREMENTS = [
    "attrs~=23.1",
    "cachetools~=5.3",
    "google-vizier==0.1.11",
    "jax==0.4.13",
    "jaxlib==0.4.13",
    "portpicker~=1.6",
    "tensorflow-model-optimization==0.7.5",
]

# TensorFlow 2.14's own and-cuda extra, less tensorrt, which has no build for Python 3.11.
CUDA_LIBRARIES = [
    "nvidia-cublas-cu11==11.11.3.6",
    "nvidia-cuda-cupti-cu11==11.8.87",
    "nvidia-cuda-nvcc-cu11==11.8.89",
    "nvidia-cuda-runtime-cu11==11.8.89",
    "nvidia-cudnn-cu11==8.7.0.84",
    "nvidia-cufft-cu11==10.9.0.58",
    "nvidia-curand-cu11==10.3.0.86",
    "nvidia-cusolver-cu11==11.4.1.48",
    "nvidia-cusparse-cu11==11.7.5.86",
    "nvidia-nccl-cu11==2.16.5",
]

setup(
    name="sketch-agg",
    version="0.1.0",
    description="Sketched, distributed-DP secure aggregation for TensorFlow Federated",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires="==3.11.*",
    packages=[
        *find_packages(include=["sketch_agg", "sketch_agg.*"]),
        "sketch_agg_tasks",
        *(f"sketch_agg_tasks.{name}" for name in find_packages("tasks")),
    ],
    package_dir={"sketch_agg_tasks": "tasks"},
    package_data={"sketch_agg": ["py.typed"]},
    install_requires=[
        "absl-py~=1.4",
        "cryptography>=42",
        "dp-accounting==0.4.3",
        "grpcio~=1.63",  # Earlier ones ignore the limit on connections.
        "matplotlib>=3.8",
        "mlxtend==0.23.4",
        "numba>=0.68",
        "numpy~=1.25",
        "pandas>=2.1",
        "pyyaml>=6",
        "scipy~=1.11",
        "tensorflow~=2.14.1",
        "tensorflow-privacy==0.9.0",
        "tqdm~=4.64",
        *TFF_REQUIREMENTS,
    ],
    extras_require={
        "gpu": CUDA_LIBRARIES,
        "ray": ["ray>=2.40"],
        "dev": [
            "hypothesis",
            "mpmath",
            "mypy",
            "psutil",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scikit-learn",
            "types-PyYAML",
        ],
    },
    entry_points={
        "console_scripts": ["sketch-agg = sketch_agg.cli.main:main"],
        "sketch_agg.tasks": [
            "digits = sketch_agg_tasks.digits:load",
            "emnist = sketch_agg_tasks.emnist:load",
            "stackoverflow = sketch_agg_tasks.stackoverflow:load",
            "classify = sketch_agg_tasks.classify:load",
        ],
    },
)
