"""The F-EMNIST network and cohorts in PyTorch, for the peers that scripts/benchmark.py times."""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
import torch
from torch import nn

BATCH_SIZE, CLIENT_RATE, CLIP, NOISE_MULTIPLIER = 20, 0.01, 0.1, 0.5


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("cohorts", type=Path, help="a folder of ROUND-SEAT.npz files")
    parser.add_argument("result", type=Path)
    parser.add_argument("--rounds", type=int, required=True, help="with the untimed first")
    parser.add_argument("--clients", type=int, required=True)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    return parser.parse_args()


def load_client(folder: Path, round_number: int, seat: int) -> list[torch.Tensor]:
    with np.load(folder / f"{round_number}-{seat}.npz") as file:
        images, labels = torch.from_numpy(file["inputs"]), torch.from_numpy(file["targets"])
    return [images.permute(0, 3, 1, 2), labels.long()]


def write_result(path: Path, round_ends: list[float]) -> None:
    path.write_text(json.dumps({"seconds": statistics.median(np.diff(round_ends))}))


class Network(nn.Module):
    """Channels last and with the ReLU after the pool, which are its fastest form on a CPU."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self._is_bfloat16 = precision == "bfloat16"
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3), nn.MaxPool2d(2), nn.ReLU(True), nn.Conv2d(32, 64, 3), nn.ReLU(True)
        ).to(memory_format=torch.channels_last)
        self.head = nn.Sequential(
            nn.Dropout(0.25), nn.Linear(7744, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 62)
        )

    def loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, self._is_bfloat16):
            logits = self.head(self.features(images).permute(0, 2, 3, 1).flatten(1))
        return nn.functional.cross_entropy(logits.float(), labels)
