import csv
import io
from statistics import mean, stdev

import pytest
from helpers import QUICK

import trainer
from trainer.experiments import comparison, formats, result
from trainer.experiments.studies import STUDIES
from trainer.methods import palette, registry
from trainer.utils.errors import EvenhandError
from trainer.utils.progress import Progress
from trainer.utils.text import to_csv

COLUMNS = {"target": "shape", "biases": ["background", "colour"]}
OPTIONS = COLUMNS | QUICK

pytestmark = pytest.mark.usefixtures("converted_backbone")


class StageRecorder(Progress):
    """Records the training stages, and interrupts the run after `interrupt_after` of them."""

    def __init__(self, interrupt_after=None):
        self.interrupt_after = interrupt_after
        self.names = []

    def start_stage(self, name, total):
        if name.startswith("Training"):
            if len(self.names) == self.interrupt_after:
                raise KeyboardInterrupt
            self.names.append(name)


@pytest.fixture(scope="module")
def tiny_options(tiny_encoder):
    """Options for tests in which accuracy does not matter."""
    return {"backbone": tiny_encoder, "settings": {"epochs": 1, "steps_per_epoch": 2}}


def test_compare_resumes_and_reports_the_models_metrics(shapes, home):
    options = OPTIONS | {"methods": ["vanilla", "logit-adjust"], "seeds": 2}
    with pytest.raises(KeyboardInterrupt):
        trainer.compare(shapes, progress=StageRecorder(interrupt_after=3), **options)
    assert result.list_finished() == {}
    resumed = StageRecorder()
    leaderboard = trainer.compare(shapes, progress=resumed, **options)
    assert resumed.names == ["Training Logit adjustment"]

    (directory,) = result.list_finished().values()
    cards = [
        trainer.load_model(directory / f"models/seed-{seed}/logit-adjust").card for seed in (0, 1)
    ]
    assert [len(card.variants) for card in cards] == [6, 1]
    assert [card.config.tune for card in cards] == [True, False]
    assert cards[1].settings.items() >= cards[0].chosen.items()
    worst = [card.metrics.worst_group_accuracy for card in cards]
    rows = {
        row["Method"]: row
        for row in csv.DictReader(io.StringIO((directory / "table.csv").read_text("utf-8-sig")))
    }
    adjusted = rows["Logit adjustment"]
    assert (
        float(adjusted["Worst group"]),
        float(adjusted["Worst group, spread"]),
    ) == pytest.approx((mean(worst), stdev(worst)))
    assert (adjusted["Bias labels"], adjusted["Selected by"]) == ("train and val", "groups")
    assert (rows["Vanilla"]["Bias labels"], rows["Vanilla"]["Selected by"]) == ("none", "classes")
    assert leaderboard.records[0]["Worst group"] >= leaderboard.records[1]["Worst group"]
    assert "Logit adjustment" in (directory / "figure-1.svg").read_text()


def test_a_leaderboard_without_bias_labels_names_its_metrics_as_class_metrics(shapes, tmp_path):
    options = {"target": "shape", "methods": ["vanilla"], "seeds": 1, "tune": False, **QUICK}
    leaderboard = trainer.compare(shapes, out=tmp_path, **options)
    scores = trainer.load_model(tmp_path / "models/seed-0/vanilla").scores
    (record,), (figure,) = leaderboard.records, leaderboard.figures
    assert "Worst group" not in record
    assert record["Lowest class"] == min(
        scores.is_correct[scores.labels == y].mean() for y in (0, 1)
    )
    assert record["Accuracy"] == scores.is_correct.mean()
    assert (figure.x_title, figure.y_title) == ("Average class accuracy", "Lowest class accuracy")


def test_a_single_bias_method_rejects_several_biases(shapes, tmp_path):
    with pytest.raises(EvenhandError, match="rnf cannot take several biases"):
        trainer.compare(shapes, methods=["rnf"], out=tmp_path, **OPTIONS)


def test_a_directory_with_other_files_is_not_overwritten(shapes, tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(EvenhandError, match="holds other things"):
        trainer.study("alpha", shapes, out=tmp_path, **OPTIONS)
    assert (tmp_path / "table.csv").read_text() == "mine"


def run_study(name, data, directory, options):
    """Run the study `name` with one seed, check its files, and return its result."""
    study = trainer.study(name, data, seeds=1, out=directory, **options)
    assert result.load_result(directory) == study
    assert len(list(directory.glob("figure-*.svg"))) == len(study.figures) >= 2
    assert all(figure.points for figure in study.figures)
    return study


# For each sweep: a method, a function that reads the varied parameter from a card, and its values.
SWEEPS = {
    "data-fraction": ("echoes", lambda c: c.data.pictures["train"], [14, 24, 40, 64, 80, 96]),
    "alpha": ("echoes", lambda c: c.settings["alpha"], [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 1]),
    "class-balance": ("echoes", lambda c: c.settings["balance_classes"], [0, 1]),
    "conflict-share": ("echoes", lambda c: c.data.options.skew, [0.995, 0.99, 0.98]),
    "naive-active": ("naive-pd", lambda c: c.settings["rebalance"], [0, 1]),
    "bias-count": ("active-pd", lambda c: len(c.biases), [1, 1, 2]),
    "exchange": ("active-pd", lambda c: c.target.name, ["shape", "background"]),
    "skew": (
        "vanilla",
        lambda c: round(c.train_counts[0, 1] / c.train_counts[:, 1].sum(), 1),
        [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9],
    ),
    "proxy-size": ("active-pd", lambda c: c.settings["proxy_size"], [2, 8, 32, 64, 128, 512]),
}


@pytest.mark.parametrize("name", sorted(STUDIES.keys() - {"biased-models", "tsne"}))
def test_every_sweep_varies_its_parameter(name, shapes, tiny_options, tmp_path):
    method, read_parameter, expected = SWEEPS[name]
    # Without a guard or counterfactual pairs, no method runs the search.
    settings = tiny_options["settings"] | {"guard": 0, "edit_weight": 0}
    data, options = shapes, COLUMNS | tiny_options | {"settings": settings}
    if name == "conflict-share":  # 0.5% of a class must be at least one image.
        data = "demo"
    if name == "skew":
        options |= {"methods": [method], "settings": tiny_options["settings"]}
    run_study(name, data, tmp_path, options)
    paths = sorted(tmp_path.glob(f"models/*/seed-0/{method}"))
    assert [read_parameter(trainer.load_model(path).card) for path in paths] == expected


def test_the_biased_model_of_echoes_misclassifies_more_conflicts_than_erm(shapes, tmp_path):
    records = run_study("biased-models", shapes, tmp_path, OPTIONS).records
    errors = {row["Biased model"]: row["Conflicting training error"] for row in records}
    assert errors["Echo"] > errors["ERM"]


def test_the_tsne_study_plots_every_test_image(shapes, tmp_path):
    figures = run_study("tsne", shapes, tmp_path, OPTIONS).figures
    assert [len(figure.points) for figure in figures] == [32, 32]


def test_the_repr_shows_the_title_and_the_table():
    table = [{"Method": "<b>", "Gap": "1.0 ± 0.5"}]
    study = result.ExperimentResult(title="A & B", method="", table=table, records=[], figures=[])
    assert repr(study).split() == ["A", "&", "B", "Method", "Gap", "<b>", "1.0", "±", "0.5"]
    assert "<h4>A &amp; B</h4>" in study._repr_html_()
    assert "<td>&lt;b&gt;</td>" in study._repr_html_()


def test_the_selection_unit_matches_the_description_on_the_card(demo_models, shape_models):
    cards = [model.card for model in (*demo_models.values(), *shape_models.values())]
    units = [comparison._get_selection_unit(card) for card in cards]
    phrases = {"classes": "class", "groups": "group", "inferred groups": "inferred group"}
    assert set(units) == {"nothing", *phrases}
    for card, unit in zip(cards, units, strict=True):
        expected = f"average {phrases[unit]} accuracy" if unit in phrases else "nothing else"
        assert expected in card.selection


def test_user_text_is_escaped_in_every_format():
    name = "=a_b|[x](http://e.example) 5% \\input"
    table = [{"Task": name, "Gap": "1.0 ± 0.5"}]
    study = result.ExperimentResult(title="", method="", table=table, records=[], figures=[])
    assert formats.to_latex(study).splitlines()[4] == (
        r"=a\_b$|${[}x](http://e.example) 5\% \textbackslash{}input & 1.0 $\pm$ 0.5 \\"
    )
    assert r"| \=a\_b\|\[x\]\(http" in formats.to_markdown(study)
    rows = list(
        csv.reader(io.StringIO(to_csv([{"@name": name, "label": "-1"}]).decode("utf-8-sig")))
    )
    assert rows == [["'@name", "label"], [f"'{name}", "-1"]]


def test_the_default_methods_have_unique_colours():
    colours = palette.get_colours([about.title for about in registry.list_methods().values()])
    assert [colours.count(colour) for colour in colours[:4]] == [1, 1, 1, 1]


@pytest.mark.parametrize("has_out", [False, True])
def test_a_comparison_with_other_methods_keeps_the_first(
    has_out, shapes, tiny_options, home, tmp_path
):
    directory = tmp_path / "out" if has_out else None
    options = COLUMNS | tiny_options | {"seeds": 1, "tune": False, "out": directory}
    trainer.compare(shapes, methods=["vanilla", "lff"], **options)
    recorder = StageRecorder()
    for _ in range(2):
        trainer.compare(shapes, methods=["vanilla", "reweight"], progress=recorder, **options)
    assert recorder.names == ["Training Reweighting"]
    directories = result.list_finished([directory] if has_out else []).values()
    tables = [result.load_result(path).table for path in directories]
    methods = sorted(sorted(row["Method"] for row in table) for table in tables)
    assert methods == [["LfF", "Vanilla"], ["Reweighting", "Vanilla"]]
