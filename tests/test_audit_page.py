"""The Audit page: audits of tables and ONNX files, and repairs, as stored jobs."""

import numpy as np
import onnxruntime
import pytest
from helpers import run_cli, wait_until
from onnx_classifiers import SHAPE_OPTIONS, write_colour_classifier
from pages import (
    click_button,
    download_file,
    find_widget,
    get_visible_text,
    list_download_names,
    open_app,
    rerun,
    run_queued_audit,
    set_widget,
    upload_files,
    visit_page,
)
from user_models import CLASSES, StampReader, export_module, write_stamped_colours

import trainer
from trainer.data.sources import demo
from trainer.models.config import TrainConfig
from trainer.runs import audits, jobs, store
from trainer.utils import files, paths, trash

LAUNCH_WORKER = jobs._launch_worker
GROUPS_QUESTION = "Which labelled groups does it fail?"
TARGET, BIASES = "Target: the true class", "Biases: what to group by"


@pytest.fixture(autouse=True)
def isolated_audits(tmp_path, monkeypatch):
    """Keep the session's home, which has cached features. Jobs stay queued until they are run."""
    monkeypatch.setattr(jobs, "_launch_worker", store.Job.write_state)
    monkeypatch.setattr(paths, "get_audits_directory", lambda: tmp_path / "audits")
    monkeypatch.setitem(trash.SOURCE_DIRECTORIES, "audit", paths.get_audits_directory)


def upload_table(content):
    app = set_widget(open_app("audit"), "Question", GROUPS_QUESTION)
    assert "A table needs a row per image" in get_visible_text(app.main)
    return upload_files(app, ("p.csv", content.encode(), "text/csv"))


def upload_model(path, data):
    app = upload_files(open_app("audit"), (path.name, path.read_bytes(), ""))
    app.selectbox(key="audit/data").set_value("A path on this machine").run()
    app.text_input(key="audit/path").set_value(str(data))
    return rerun(app)


def configure_model(app, classes):
    find_widget(app, "Resize by").set_value("stretch")
    find_widget(app, "Scale pixels as").set_value("0..1")
    return set_widget(app, "Classes in the order of its outputs, one a line", "\n".join(classes))


def visit_other_page(app):
    app.query_params = {}  # A page link drops the parameter `audit`.
    return visit_page(app, "results")


def get_tile_values(app):
    return [metric.value for metric in app.metric]


def test_a_table_and_its_result_survive_other_pages_and_a_reload():
    app = upload_table("label,prediction,site\n" + "a,a,x\na,b,y\na,a,y\nb,b,x\nb,b,y\n" * 30)
    click_button(set_widget(app, BIASES, ["site"]), "Audit")
    assert get_tile_values(app) == ["50.0%", "87.5%", "80.0%"]
    visit_other_page(app)
    page_text = get_visible_text(visit_page(app, "audit").main)
    assert ("Using p.csv" in page_text, find_widget(app, BIASES).value) == (True, ["site"])
    assert get_tile_values(app) == get_tile_values(open_app("audit")) == ["50.0%", "87.5%", "80.0%"]
    assert b"site: y" in download_file(app, "Download report")

    first_names = list_download_names(app)
    click_button(set_widget(app, BIASES, []), "Audit")
    assert get_tile_values(app)[0] == "66.7%"
    assert not {*first_names} & {*list_download_names(app)}
    set_widget(app, "Result of", audits.list_audits()[-1].name)
    assert "The table's own labels. Target: label. Biases: site." in get_visible_text(app.main)
    assert get_tile_values(app)[0] == "50.0%"


def test_a_table_is_grouped_by_age_bands_despite_an_id_column_and_blank_predictions():
    rows = [
        f"p{index},{'ab'[index % 2]},{'ab'[index % 2 if index < 100 else 0]},{index // 2},x"
        for index in range(200)
    ]
    content = "\n".join(["patient,diagnosis,prediction,age,site", *rows, "q,a,,9,x", "r,b,,9,x"])
    app = upload_table(content)
    assert find_widget(app, TARGET).value == "diagnosis"
    click_button(set_widget(app, BIASES, ["age"]), "Audit")
    assert "under Cut into bands" in get_visible_text(app.main)
    click_button(set_widget(app, "Cut age into bands at", "50"), "Audit")
    assert get_tile_values(app) == ["0.0%", "75.0%", "75.0%"]
    assert "2 rows have a blank prediction" in get_visible_text(app.main)

    upload_files(app, ("q.csv", b"patient,first,second,prediction\np,a,a,a\nq,b,b,b\n", ""))
    assert find_widget(app, TARGET).value is None
    assert "Choose the column that has each image's true class" in get_visible_text(app.main)
    click_button(set_widget(app, TARGET, "patient"), "Audit")
    assert "true classes are read from 'patient'" in get_visible_text(app.main)


def test_a_worker_measures_groups_while_another_page_is_open(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_launch_worker", LAUNCH_WORKER)
    path = write_colour_classifier(tmp_path / "m.onnx")
    expected = trainer.audit(path, shapes, target="shape", biases=["colour"], **SHAPE_OPTIONS)
    app = set_widget(upload_model(path, shapes), "Question", GROUPS_QUESTION)
    configure_model(app, SHAPE_OPTIONS["classes"])
    app.main.selectbox(key=f"audit/target/{shapes}").set_value("shape").run()
    app.main.multiselect[0].set_value(["colour"]).run()
    blocking_run = store.create_run(TrainConfig(data="demo"))
    click_button(app, "Audit").main.button(
        key=f"audit/cancel/{audits.list_audits()[0].name}"
    ).click()
    assert "Cancelled." in get_visible_text(rerun(app).main)
    assert jobs.list_active_jobs() == [blocking_run]
    files.delete_directory(blocking_run.directory)
    click_button(app, "Run it again")
    wait_until(lambda: not jobs.list_active_jobs())
    assert "has finished" in get_visible_text(visit_other_page(app).sidebar)
    click_button(app, "See the result")
    assert get_tile_values(app)[0::2] == [
        f"{expected.worst_group_accuracy:.1%}",
        f"{expected.accuracy:.1%}",
    ]


def test_a_queued_audit_protects_the_cache_and_a_deleted_one_is_restored(shapes, home, tmp_path):
    app = upload_model(write_colour_classifier(tmp_path / "m.onnx"), shapes)
    assert "(under Resize by)" in get_visible_text(click_button(app, "Audit").main)
    assert audits.list_audits() == []
    click_button(click_button(configure_model(app, ["disc", "square"]), "Audit"), "Audit")
    (audit,) = jobs.list_active_jobs()
    assert "Queued" in get_visible_text(open_app("audit").main)
    with pytest.raises(trainer.EvenhandError, match=r"m\.onnx, shortcuts \(audit 1\)” is using"):
        jobs.delete_cache()

    audit.write_state(store.RunState(status="cancelled"))
    assert not rerun(app).error
    click_button(app, "Run it again")
    (second_audit,) = jobs.list_active_jobs()
    assert second_audit.model_file.read_bytes() == (tmp_path / "m.onnx").read_bytes()
    second_audit.write_state(store.RunState(status="cancelled"))
    click_button(click_button(rerun(app), "Delete audit"), "Yes, delete")
    app = open_app("audit", audit=second_audit.name)
    assert "the Runs page can restore it" in get_visible_text(app.main)
    assert "m.onnx, shortcuts (audit 2): 7 d left" in get_visible_text(visit_page(app, "runs"))
    click_button(app, "Restore")
    assert audits.list_audits() == [second_audit, audit]
    assert audit.name in run_cli("list").stdout
    assert run_cli("delete", "audit", audit.name).returncode == 0
    assert audits.list_audits() == [second_audit]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Raised by the ONNX exporter.
@pytest.mark.usefixtures("reduced_search", "quick_training")
def test_a_finding_leads_to_a_repair_whose_file_downloads(shared, converted_backbone, tmp_path):
    path = export_module(StampReader().eval(), tmp_path / "m.onnx")
    app = configure_model(upload_model(path, write_stamped_colours(shared)), CLASSES)
    run_queued_audit(click_button(set_widget(app, "Image size for the search", demo.SIZE), "Audit"))
    assert "Mark at the top right: the model leans on it" in get_visible_text(app.main)
    assert find_widget(app, "Findings to remove").value == [1]

    run_queued_audit(click_button(app, "Repair the model"))
    app = open_app("audit")
    assert "Repaired, as far as edited copies show" in get_visible_text(app.main)
    content = download_file(app, "Download repaired ONNX")
    original, repaired = map(onnxruntime.InferenceSession, (path.read_bytes(), content))
    inputs = {"image": np.ones((1, *original.get_inputs()[0].shape[1:]), np.float32)}
    assert not np.allclose(original.run(None, inputs), repaired.run(None, inputs))
    assert list_download_names(app) == ["m-2-repaired.onnx", "m-2-repair-report.html"]
