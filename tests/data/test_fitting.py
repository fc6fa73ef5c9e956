"""What is fitted to a table, with the statistics answered here, exactly or with seeded noise."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sketch_agg.data import frames, labelled
from sketch_agg.data.preprocessing import Preprocessing
from sketch_agg.data.statistics import Names, Noisy, exact_answer, run_fitting
from sketch_agg.errors import ConfigError, DataError
from sketch_agg.plan.statistics import StatisticsPlan
from sketch_agg.privacy.selection import select_names
from sketch_agg.training.model_files import load_plain
from sketch_agg.training.resolve import open_task, resolve_config
from sketch_agg.training.settling import with_model
from sketch_agg.training.statistics import planned_cost

USERS, ROWS = 400, 1200


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    columns = {"user": [f"u{n}" for n in random.permutation(ROWS) % USERS]}
    columns |= {"age": random.integers(20, 80, ROWS), "label": random.choice(["cat", "dog"], ROWS)}
    return pd.DataFrame(columns)


@pytest.fixture
def fit(tmp_path):
    def fit(table, separator=",", vectors=None, **settings):
        """Returns the task at ε = 8. `vectors` collects each sum's vector from each user."""
        table.to_csv(tmp_path / "a.csv", index=False, sep=separator)
        given = {"task": "classify", "data": tmp_path / "a.csv", "epsilon": 8} | settings
        draft = open_task(config := resolve_config(given))
        plan = StatisticsPlan(config.replace(population=len(draft.users)))
        random, costs = np.random.default_rng(0), []

        def answer(request):
            costs.append(plan.cost(request.share, isinstance(request, Names)))
            stddev = (request.share * plan.precision) ** -0.5
            if isinstance(request, Names):
                delta, names = (
                    plan.selection_delta(request.share),
                    map(request.names_of, draft.users),
                )
                return select_names(names, stddev, delta, random.bytes)
            own = {user: request.vector_of(user) for user in draft.users}
            assert max(map(np.linalg.norm, own.values())) <= 1 + 1e-9
            (vectors if vectors is not None else {})[request.name] = own
            total = exact_answer(request, draft.users).total
            return Noisy(total + random.normal(0, stddev, request.size), stddev)

        task = run_fitting(draft.finish(plan.noise_level), answer)
        planned = planned_cost(draft, plan)[1]
        assert sum(cost.precision for cost in costs) <= planned.precision * (1 + 1e-9)
        assert sum(cost.delta for cost in costs) <= planned.delta * (1 + 1e-9)
        return task

    return fit


def columns(task):
    return {column["name"]: column for column in task.notes["preprocessing"]["columns"]}


def inputs(task):
    return np.concatenate([x for x, _ in (*task.clients.values(), *task.test_clients.values())])


def test_each_kind_of_column_is_found_and_one_users_odd_cells_decide_nothing(table, fit):
    random = np.random.default_rng(1)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, ROWS), "D")
    table = table.assign(
        pay=np.where(random.random(ROWS) < 0.4, "NA", random.integers(900, 3000, ROWS).astype(str)),
        member=random.choice(["Yes", "no"], ROWS),
        answer=random.choice(["yes", "no", "maybe"], ROWS),
        joined=days.strftime("%d/%m/%Y"),
        review=[f"it took {n} minutes to arrive" for n in range(ROWS)],
        nothing="",
    ).astype(str)
    odd = pd.DataFrame([dict.fromkeys(table, "hunter2") | {"user": "u1", "label": "cat"}] * 5000)
    task = fit(pd.concat([table, odd]), epsilon=20)
    found = columns(task)
    assert {name: column["kind"] for name, column in found.items()} == {
        "age": "number",
        "pay": "number",
        "member": "boolean",
        "answer": "category",
        "joined": "date",
        "review": "text",
    }
    assert [name for name in found if found[name]["has_gaps"]] == ["pay"]
    assert found["answer"]["categories"] == ["maybe", "no", "yes"]
    assert found["pay"]["fill"] == pytest.approx(1950, rel=0.1)
    assert task.notes["preprocessing"]["formats"]["date_order"] == "day_first"
    assert "hunter2" not in json.dumps(task.notes)
    for line in ("User column: user", "Label column: label", "nothing: left out", "joined: date"):
        assert line in task.description
    x, _ = task.clients["u1"]
    assert np.isfinite(x).all() and x.shape[1:] == task.model_fn().input_shape[1:]


def test_one_users_rows_change_no_other_users_vote(table, fit):
    table = table.assign(n=range(ROWS), pay="1.234", city="Rome").astype(str)
    odd = pd.DataFrame([{"user": "u1", "age": "1,5", "label": "x", "pay": "01/13/2020"}] * 300)
    first, second = {}, {}
    fit(table, ";", first)
    fit(pd.concat([odd, table])[table.columns], ";", second)
    for name in ("kinds of columns", "rough ranges"):
        changed = [u for u in first[name] if not np.array_equal(first[name][u], second[name][u])]
        assert changed == ["u1"]


@pytest.mark.parametrize(
    ("separator", "cells", "settings", "expected"),
    [
        (";", ["52.000", "990"], {}, [990, 52_000]),
        (";", ["52.000", "0.125"], {}, [0.125, 52]),
        (",", ["1,234", "990"], {}, [990, 1234]),
        (",", ["1,234", "2,5"], {}, [1.234, 2.5]),
        (";", ["52.000", "990"], {"decimal_mark": "point"}, [52, 990]),
        (";", ["52.000", "1,234"], {"plain_columns": True}, [1.234, 52]),
    ],
)
def test_the_other_numbers_show_what_a_mark_means(table, fit, separator, cells, settings, expected):
    task = fit(table.assign(pay=cells * (ROWS // 2)), separator, **settings)
    assert np.unique(inputs(task)[:, 1]).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["index", "rownames", "Unnamed: 0", "anything"])
def test_a_row_number_is_no_feature_but_a_time_keeps_its_seconds(table, fit, name):
    table = table.assign(**{name: range(1, ROWS + 1)}, time=1_700_000_000 + np.arange(ROWS))
    task = fit(table.assign(visit=table.groupby("user").cumcount()), epsilon=50)
    assert list(columns(task)) == ["age", "time", "visit"]
    assert len(np.unique(inputs(task)[:, 1])) == ROWS
    assert name in columns(fit(table, feature_columns=[name, "age"]))


def test_without_noise_a_time_is_scaled_to_its_own_spread(table, fit):
    task = fit(table.assign(time=1.7e9 + np.arange(ROWS)), epsilon=None, noise_multiplier=0)
    scaled = np.asarray(task.model_fn().layers[0](inputs(task)))[:, 1]
    assert (scaled.mean(), scaled.std()) == (pytest.approx(0, abs=0.1), pytest.approx(1, abs=0.1))


def test_a_missing_label_is_no_class_unless_it_is_listed_and_its_user_keeps_a_seat(table, fit):
    table.loc[:499, "label"] = ["NA", "NULL", "nan", "\\N", ""] * 100
    table.loc[table.user == "u1", "label"] = "NA"
    table.loc[table.user == "u2", "label"] = ["Cat", "cat.", "rare"]
    task = fit(table)
    assert task.notes["classes"] == ["cat", "dog"]
    assert len(task.clients) + len(task.test_clients) == USERS
    assert (task.clients["u1"][0].shape, task.clients["u2"][1].tolist()) == ((0, 1), [0, 0])
    assert fit(table, classes="cat,NA").clients["u1"][1].tolist() == [1, 1, 1]


def test_rare_categories_share_a_bucket_and_few_users_hash_them(table, fit):
    table = table.assign(zip=[10115.0, 80331] * (ROWS // 2))
    table.loc[table.user == "u1", "zip"] = [1, 2, np.nan]
    task = fit(table, categorical_columns="zip", exclude_columns="age")
    assert columns(task)["zip"]["categories"] == ["10115", "80331"]
    assert sorted(task.clients["u1"][0].tolist()) == [[0, 0, 0, 3], [0, 0, 3, 0], [0, 0, 3, 0]]
    hashed = fit(table, categorical_columns="zip", classes="cat,dog", epsilon=0.3)
    assert (columns(hashed)["zip"]["categories"], inputs(hashed).shape[1]) == (None, 1 + 64 + 1)


@pytest.mark.parametrize(
    ("header", "is_doubtful"),
    [
        ("x,y,z,activity", True),
        ("age,class,survived", True),
        ("activity,x,y", True),
        ("age,sex,class", False),
        ("y,x1,x2", False),
        ("x,y", False),
    ],
)
def test_a_doubtful_label_must_be_named(write, header, is_doubtful):
    rows = "".join(f"u{n}{f',{n % 2}' * len(header.split(','))}\n" for n in range(50))
    settings = {"task": "classify", "data": write("a.csv", f"user,{header}\n{rows}")}
    if is_doubtful:
        with pytest.raises(DataError, match="Name the label with --label_column"):
            open_task(resolve_config(settings))
        settings["label_column"] = header.rpartition(",")[2]
    assert f"Label column: {settings.get('label_column', '')}" in (
        open_task(resolve_config(settings)).sized().description
    )


def test_columns_of_one_name_stay_apart(table, fit, tmp_path):
    table.insert(3, "age", -table.age, allow_duplicates=True)
    task = fit(table, test_data=tmp_path / "a.csv")
    assert list(columns(task)) == ["age", "age (2)"]
    assert all((x[:, 0] == -x[:, 1]).all() and len(x) for x, _ in task.test)


def test_a_regressions_label_is_scaled_privately_or_by_its_range(table, fit):
    table = table.assign(label=(5000 + 10.0 * table.age).astype(object))
    table.loc[table.user == "u1", "label"] = [1e30, "unknown", 5500]
    task = fit(table, task="regress")
    centre, scale = task.target_scaling
    assert (centre, scale) == (pytest.approx(5495, abs=50), pytest.approx(173, rel=0.4))
    x, y = task.clients["u2"]
    np.testing.assert_allclose(centre + scale * y, 5000 + 10 * x, rtol=1e-6)
    assert len(task.clients["u1"][1]) == 2
    assert fit(table, task="regress", label_range="5000,6000").target_scaling == (5500, 250)


def test_a_table_of_image_files_gives_their_pixels(table, fit, tmp_path):
    Image.new("RGB", (50, 20), (255, 0, 51)).save(tmp_path / "cat.png")
    Image.new("L", (9, 9), 102).save(tmp_path / "dog.JPG")
    (tmp_path / "broken.png").write_text("no image")
    table["photo"] = table.label.map({"cat": "cat.png", "dog": "dog.JPG"})
    table.loc[table.user == "u1", "photo"] = ["broken.png", "absent.png", "a.csv"]
    task = fit(table, image_shape=None)
    x, y = task.clients["u2"]
    assert x.shape == (3, 32, 32, 3) and "age: left out" in task.description
    np.testing.assert_allclose(x[:, 5, 5], np.array([[1, 0, 0.2], [0.4] * 3])[y], atol=0.01)
    assert not task.clients["u1"][0].any()
    assert inputs(fit(table, image_column="photo", image_shape="6x4")).shape[1:] == (6, 4, 1)
    with pytest.raises(DataError, match="none can be read"):
        fit(table.assign(photo="elsewhere/" + table.label + ".png"))


def test_rows_are_dealt_evenly_or_with_a_skew_whatever_their_order(table, fit):
    table, dealt = (
        table.drop(columns="user"),
        {"simulated_users": 70, "clients_per_round": 9, "classes": "cat,dog"},
    )

    def labels(table, **settings):
        task = fit(table, **dealt, **settings)
        return [y.tolist() for _, y in (*task.clients.values(), *task.test_clients.values())]

    def purity(users):
        return sum(max(y.count(0), y.count(1)) for y in users) / ROWS

    even, skewed = labels(table), labels(table, label_skew=0.05)
    assert sorted(set(map(len, even))) == [17, 18] and len(even) == len(skewed) == 70
    assert sum(map(len, skewed)) == ROWS and purity(even) < 0.65 < 0.85 < purity(skewed)
    assert labels(table[::-1]) == even != labels(table, seed=1)
    with pytest.raises(DataError, match="no client_id column"):
        fit(table)


def test_between_machines_the_model_follows_from_the_settings_alone(write, tmp_path):
    shared = {"task": "regress", "feature_columns": "age,city,text,day", "label_range": "0,9"}
    shared |= {"categorical_columns": "city", "date_columns": "day", "population": 50}
    own = write(
        "own.csv", "day,text,city,age,label\n01/05/2024,hi,Rome,,3\n13/05/2024,,Oslo,40,4\n"
    )

    def task(**settings):
        config = resolve_config(
            shared, {"clients_per_round": 5, "noise_multiplier": 0.05}, settings
        )
        found, _, requests = planned_cost(open_task(config), StatisticsPlan(config, deployed=True))
        assert requests[0].name == "rough ranges"
        return found

    server, client = task(), task(data=own, single_user=True, test_fraction=0)
    assert columns(server) == columns(client)
    ((x, _),) = client.clients.values()
    assert np.ptp(x[:, 1]) == 12 and "too few users" not in client.description
    server.model_fn().save(tmp_path / "model.keras")
    assert np.isnan(x).sum() == 1 and np.isfinite(load_plain(tmp_path / "model.keras")(x)).all()
    with pytest.raises(ConfigError, match="Give --label_range"):
        task(data=own, single_user=True, label_range=None)


def test_a_large_table_gives_up_its_columns_and_can_read_them_again(table, monkeypatch):
    monkeypatch.setattr("sketch_agg.data.sources.BATCH_ROWS", 100)
    with frames.lend(table.assign(city="Rome")) as name:
        config = resolve_config({"task": "classify", "data": name, "categorical_columns": "city"})
        expected = inputs(open_task(config.replace(classes="cat,dog")).sized())
        monkeypatch.setattr(labelled, "_MANY_CELLS", 0)
        draft = open_task(config.replace(classes="cat,dog"))
        for _ in range(2):
            np.testing.assert_array_equal(inputs(draft.sized()), expected)
    assert sorted(expected[:, 0]) == sorted(table.age)


@pytest.mark.parametrize(
    "settings, different", [({}, 1), ({"word_letters": 0}, 2), ({"by_rule": "none"}, 2)]
)
def test_the_rule_cuts_words_unless_a_setting_says_otherwise(tmp_path, table, settings, different):
    table = table.drop(columns="age").assign(text=np.resize(["delayed", "delays"], ROWS))
    table.to_csv(data := tmp_path / "a.csv", index=False)
    given = {"task": "classify", "data": data, "epsilon": 8, "classes": "cat,dog"} | settings
    task = open_task(with_model(resolve_config(given))).sized()
    assert len(np.flatnonzero(inputs(task).any(0))) == different


def test_the_stored_preprocessing_has_a_version(table, fit, write):
    stored = fit(table).notes["preprocessing"]
    found = Preprocessing.read(write("p.json", json.dumps(stored)))
    assert found.to_json() == stored
    for change, message in (({"format_version": 2}, "newer"), ({"columns": [3]}, "damaged")):
        with pytest.raises(DataError, match=message):
            Preprocessing.read(write("p.json", json.dumps(stored | change)))


@pytest.mark.parametrize("header", ["age,label", "user,age,label"])
@pytest.mark.parametrize(
    "label", [{"task": "classify", "classes": "a,b"}, {"task": "regress", "label_range": "0,9"}]
)
def test_a_client_whose_file_has_no_rows_keeps_its_seat(tmp_path, header, label):
    (data := tmp_path / "a.csv").write_text(header + "\n")
    config = resolve_config(label | {"data": data, "single_user": True, "test_fraction": 0})
    plan = StatisticsPlan(config.replace(population=1000), deployed=True)
    task, _, requests = planned_cost(open_task(config), plan)
    ((user, (inputs, targets)),) = task.clients.items()
    assert inputs.shape == (0, 1) and len(targets) == 0
    assert requests and not any(request.vector_of(user).any() for request in requests)
