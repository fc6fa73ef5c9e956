import runpy
from pathlib import Path


def test_the_tff_program_learns(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tff_program.py"))
    assert example["accuracy"] > 0.7
    assert "ε = 28.4" in capsys.readouterr().out
