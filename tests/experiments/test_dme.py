import json

import numpy as np
import pandas as pd
import pytest

from sketch_agg.cli.main import main
from sketch_agg.errors import DataError
from sketch_agg.experiments.vectors import read_vectors


def test_estimate_is_the_clipped_mean_with_one_releases_epsilon(tmp_path):
    np.save(tmp_path / "x.npy", [[3, 4], [0, 1]] * 100)
    flags = [f"--data={tmp_path}/x.npy", f"--output_dir={tmp_path}", "--l2_clip=2.5"]
    assert main(["dme", *flags]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "estimate.npy"), [0.75, 1.5], atol=0.1)
    summary = json.loads((tmp_path / "estimate.json").read_text())
    assert summary["epsilon"] == pytest.approx(4.377, abs=0.01)


def test_measured_error_is_as_predicted(tmp_path):
    flags = ["--compression_rate=1,4", "--clients_per_round=21", f"--output_dir={tmp_path}"]
    assert main(["dme", "--noise_multiplier=0.2", *flags]) == 0
    table = pd.read_csv(tmp_path / "errors.csv")
    np.testing.assert_allclose(table.measured_error, table.predicted_error, rtol=0.08)


def test_lasso_beats_the_central_gaussian_on_a_sparse_mean(tmp_path):
    flags = ["--decode_method=lasso", "--sparsity=5", "--noise_multiplier=0.5", "--trials=3"]
    assert main(["dme", *flags, f"--output_dir={tmp_path}"]) == 0
    assert pd.read_csv(tmp_path / "errors.csv").measured_error[0] < 10_000 * 0.005**2 / 100


@pytest.mark.parametrize("text", ["1.5,2\n3,4", "Title\n\nUser;a;b\nx;1,5;2\n;;\ny;3;4\n"])
def test_reads_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "x.csv").write_text(text)
    assert read_vectors(tmp_path / "x.csv").tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize("text", ["", "1,NA\n3,4", "1,2\n3", "1,nan", "user,a\nx,1\nx,2"])
def test_refuses_bad_tables(tmp_path, text):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(DataError):
        read_vectors(tmp_path / "x.csv")
