"""Trains with ε alone on several data sets, and writes their scores and a figure.

    python scripts/epsilon_results.py DATA [NAME...]

DATA is a folder with femnist/, fashion/, health.csv.gz, ratings.csv.gz and tweets.csv.gz. A run
that has ended is not trained again. Scores on held-out users are exact: they are computed here from
the published model, and are not private.
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import sketch_agg
from sketch_agg.data.encoder import open_encoder
from sketch_agg.data.preprocessing import TEXT_NORM
from sketch_agg.data.users import DEFAULT_FRACTION, positions
from sketch_agg.runtime.process import configure_process
from sketch_agg.training.folder import RunFolder
from sketch_agg.training.resolve import load_task

RUNS, RESULTS = Path("runs/epsilon"), Path("docs/results/epsilon")


class Case(NamedTuple):
    """Holds a task's settings, and the number of seeds to run at each ε."""

    settings: dict[str, Any]
    seeds: dict[float, int]


def table(file: str, user: str, label: str, task: str = "classify", **more: Any) -> dict[str, Any]:
    return {"task": task, "data": file, "client_column": user, "label_column": label, **more}


WRITERS = {"data": "femnist", "delta": 0.000294117647}
TWEETS = table("tweets.csv.gz", "user", "label")
CASES = {
    "digits": Case({"task": "digits"}, {0.5: 1, 1: 1, 2: 1, 3: 3, 8: 1}),
    "outwork": Case(table("health.csv.gz", "id", "outwork"), {3: 3}),
    "docvis": Case(table("health.csv.gz", "id", "docvis", "regress"), {3: 3}),
    "femnist": Case({"task": "classify", **WRITERS}, {1: 1, 2: 1, 8: 1}),
    "encoder": Case(TWEETS | {"encoder": "sentence-transformers/all-MiniLM-L6-v2"}, {3: 3}),
    "words": Case(TWEETS, {3: 3}),
    "fashion": Case({"task": "classify", "data": "fashion", "simulated_users": 3000}, {1: 1, 3: 1}),
    "ratings": Case(
        table("ratings.csv.gz", "s", "y", "regress", categorical_columns="d,dept"), {3: 1}
    ),
    "cnn": Case({"task": "emnist", **WRITERS}, {8: 1}),
}
# With these the CNN trains by FedAvg, with no noise, no sketch and a clip that is far away.
NO_PRIVACY: dict[str, Any] = {
    "noise_multiplier": 0,
    "compression_rate": 1,
    "adaptive_clip": False,
    "l2_clip": 100,
    "invert_pixels": True,
    "clients_per_round": 20,
    "client_learning_rate": 0.1,
    "server_learning_rate": 1,
    "server_momentum": 0.5,
    "total_rounds": 500,
    "rounds_per_eval": 500,
    "rounds_per_checkpoint": 100,
}


def split(settings: dict[str, Any]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns a table's rows of the users who train, and of those whom a run holds out."""
    rows = pd.read_csv(settings["data"])
    is_held_out = positions(rows[settings["client_column"]].astype(str)) < DEFAULT_FRACTION
    return rows[~is_held_out], rows[is_held_out]


def score(labels: pd.Series, predictions: Any, chances: Any) -> float:
    """Returns R² for a number, the AUC for two classes, and else the accuracy."""
    if chances is None:
        return metrics.r2_score(labels, predictions)
    if chances.shape[1] == 2:
        return metrics.roc_auc_score(labels, chances[:, 1])
    return metrics.accuracy_score(labels, predictions)


def private_score(settings: dict[str, Any], folder: Path, summary: dict[str, Any]) -> float:
    if "label_column" not in settings:
        return summary["test_accuracy"]
    test = split(settings)[1]
    found: Any = sketch_agg.predict(folder, test)
    chances = found.iloc[:, 1:].to_numpy() if settings["task"] == "classify" else None
    return score(test[settings["label_column"]], found.prediction, chances)


def linear_score(settings: dict[str, Any]) -> float:
    """Scores scikit-learn's linear model, which sees all of the training rows."""
    (train, test), label = split(settings), settings["label_column"]
    if "encoder" in settings:
        encode = open_encoder(settings["encoder"]).encode
        inputs, new = (TEXT_NORM * encode(list(rows.text)) for rows in (train, test))
    elif "text" in train:
        inputs, new = map(HashingVectorizer(n_features=2**14).transform, (train.text, test.text))
    else:
        categories = settings.get("categorical_columns", "").replace(",", " ").split()
        numbers = train.columns.difference(
            [label, settings["client_column"], "rownames", *categories]
        )
        columns = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), categories), (StandardScaler(), numbers)
        )
        inputs, new = columns.fit_transform(train), columns.transform(test)
    if settings["task"] == "regress":
        return score(test[label], Ridge().fit(inputs, train[label]).predict(new), None)
    model = LogisticRegression(max_iter=1000).fit(inputs, train[label])
    return score(test[label], model.predict(new), model.predict_proba(new))


def central_score(folder: Path) -> float:
    """Trains a run's linear head afresh on all of its images together, and scores that."""
    import keras

    whole = keras.saving.load_model(RunFolder(folder).model)
    front = keras.Sequential([keras.Input(whole.input_shape[1:]), *whole.layers[:-1]])
    task = load_task(RunFolder(folder).stored_config())

    def features(pieces: Any) -> list[np.ndarray]:
        pairs = ((front.predict_on_batch(images), labels) for images, labels in pieces)
        return list(map(np.concatenate, zip(*pairs, strict=True)))

    (inputs, labels), test = features(task.clients.values()), features(task.test)
    head = keras.Sequential([keras.layers.Dense(whole.output_shape[1], kernel_initializer="zeros")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    rate = keras.optimizers.schedules.CosineDecay(0.02, 10 * -(-len(labels) // 256))
    head.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"], steps_per_execution=50)
    head.fit(inputs, labels, batch_size=256, epochs=10, verbose=0)
    return head.evaluate(*test, batch_size=4096, verbose=0)[1]


def trained(folder: Path, **settings: Any) -> dict[str, Any]:
    """Returns the summary of the run in a folder, and trains it first unless it has ended."""
    if not (path := RunFolder(folder).summary).exists():
        sketch_agg.train(**settings, output_dir=folder, quiet=True)
    return json.loads(path.read_text())


def run_case(name: str, data: Path) -> list[dict[str, Any]]:
    settings, seeds = CASES[name]
    settings = settings | ({"data": str(data / settings["data"])} if "data" in settings else {})
    rows = []
    for epsilon, seed in ((e, seed) for e, count in seeds.items() for seed in range(count)):
        folder = RUNS / f"{name}-{epsilon}-{seed}"
        summary = trained(folder, **settings, epsilon=epsilon, seed=seed)
        keys = ("rounds", "num_parameters", "bits_per_parameter", "total_upload_bytes")
        found = {"score": private_score(settings, folder, summary)} | {k: summary[k] for k in keys}
        rows.append({"case": name, "epsilon": epsilon, "seed": seed, **found})
        print(rows[-1], flush=True)
    if name == "cnn":
        exact = trained(RUNS / "cnn-exact", **settings, **NO_PRIVACY)["test_accuracy"]
    else:
        exact = linear_score(settings) if "label_column" in settings else central_score(folder)
    rows.append({"case": name, "epsilon": np.inf, "score": exact})
    print(rows[-1], flush=True)
    return rows


def draw(results: pd.DataFrame) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    names = {"digits": "Digits", "fashion": "Fashion-MNIST", "femnist": "F-EMNIST"}
    for case, label in (names | {"cnn": "F-EMNIST, the paper's CNN"}).items():
        scores = 100 * results[results.case == case].groupby("epsilon").score.mean()
        if scores.empty:
            continue
        (line,) = axes.plot(scores.drop(np.inf, errors="ignore"), "o-", label=label)
        if np.inf in scores:
            axes.axhline(scores[np.inf], color=line.get_color(), linestyle=":", linewidth=1)
    axes.set(xscale="log", xlabel="ε against the server (dotted: no privacy)", ylabel="Accuracy, %")
    axes.set_xticks(ticks := [0.5, 1, 2, 3, 8], map(str, ticks))
    axes.set_xticks([], minor=True)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(RESULTS.with_suffix(".png"), dpi=130)


def main() -> None:
    configure_process()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", choices=CASES, help="default: all")
    options, path = parser.parse_args(), RESULTS.with_suffix(".csv")
    for name in options.names or CASES:
        results = pd.DataFrame(run_case(name, options.data))
        if path.exists():
            results = pd.concat([pd.read_csv(path).query("case != @name"), results])
        results.to_csv(path, index=False, float_format="%.7g")
        draw(results)


if __name__ == "__main__":
    main()
