import json
from pathlib import Path

from sketch_agg.cli.main import main


def test_points_are_spread_over_the_nodes(ray_cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("where.py").write_text(
        "import os, sketch_agg\n"
        "from sketch_agg_tasks import digits\n"
        "@sketch_agg.task_defaults(**digits.load.defaults)\n"
        "def load(config):\n"
        "    with open(f'node{config.seed}', 'w') as file:\n"
        "        file.write(os.environ['RAY_RAYLET_PID'])\n"
        "    if config.seed == 2:\n"
        "        raise sketch_agg.SketchAggError('This seed is unlucky.')\n"
        "    return digits.load(config)\n"
    )
    Path("s.yaml").write_text(
        "task: where:load\ntotal_rounds: 2\nclients_per_round: 10\ngrid: {seed: [0, 1, 2]}"
    )
    assert main(["sweep", "s.yaml", f"--ray_address={ray_cluster.address}"]) == 1
    assert "seed = 2: This seed is unlucky." in capsys.readouterr().err
    assert Path("node0").read_text() != Path("node1").read_text()
    summaries = Path("runs/s").glob("*/summary.json")
    assert [json.loads(path.read_text())["rounds"] for path in summaries] == [2, 2]
