import json

import pytest
import tensorflow as tf

from sketch_agg.cli.main import main
from sketch_agg.codec import clip, noise
from sketch_agg.config.aggregation import MECHANISMS

AUDIT = ["audit", "--json", "--trials=2000", "--confidence=0.9999"]


def caught(capsys):
    rows = json.loads(capsys.readouterr().out)["findings"]
    return {row["canary"] for row in rows if row["epsilon_lower_bound"] > row["epsilon_claimed"]}


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_stays_below_the_claim(mechanism):
    assert main([*AUDIT, f"--mechanism={mechanism}"]) == 0


def test_catches_a_missing_clip_after_the_sketch(monkeypatch, capsys):
    monkeypatch.setattr(clip, "clip_to_unit_ball", lambda vector: tf.cast(vector, tf.float64))
    assert main(AUDIT) == 1
    assert "sketch-aligned" in caught(capsys)


def test_catches_halved_noise(monkeypatch, capsys):
    draw = noise.gaussian_noise
    monkeypatch.setattr(noise, "gaussian_noise", lambda *arguments: draw(*arguments) / 2)
    assert main(AUDIT) == 1
    assert "spike" in caught(capsys)
