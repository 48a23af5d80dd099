"""Out-of-distribution detection."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import load_portrait
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image

import trainer
from trainer.cli import main
from trainer.data.sources import demo
from trainer.encoders.base import EmbeddingLayout
from trainer.models import ood_detection


def get_ood_flags(model, paths):
    return [record.get("unfamiliar", False) for record in trainer.predict(model, paths)]


def test_a_model_flags_outliers_and_no_inliers(shape_models, tmp_path, capsys):
    outliers = [
        load_portrait(),
        Image.new("RGB", (90, 60), "white"),
        Image.fromarray(load_sample_image("flower.jpg")),
    ]
    inliers = [demo.draw_shape("disc", "dots", "blue", seed) for seed in range(90_000, 90_020)]
    for index, image in enumerate(outliers + inliers):
        image.save(tmp_path / f"{index:02}.png")
    for model in shape_models.values():
        assert get_ood_flags(model, tmp_path) == [True] * 3 + [False] * 20
    main(["predict", str(model.folder), str(tmp_path / "00.png")])
    assert capsys.readouterr().out.endswith("00.png: Unlike its training images\n")


@given(st.integers(0, 1000))
def test_a_rare_group_is_not_flagged_for_being_rare(seed):
    random = np.random.default_rng(seed)
    subject, offset, *blank_embeddings = random.normal(size=(6, 60))
    common, rare = subject + 0.3 * random.normal(size=(2, 400, 60))
    detector = ood_detection.fit_detector(common, np.array(blank_embeddings), EmbeddingLayout(60))
    assert not detector.is_ood(rare + 0.3 * offset).any()
    assert detector.is_ood(random.normal(size=(100, 60))).mean() > 0.9


LAYOUT = EmbeddingLayout(pooled=64, patch=64)
SUBJECT, RARE_SUBJECT, BLANK, *BACKGROUNDS = np.eye(64)[:7]


def make_embeddings(count, subject=None, cell_index=4):
    """Return embeddings of random `BACKGROUNDS`, with any `subject` in the cell `cell_index`."""
    random = np.random.default_rng(count)
    tokens = np.repeat(random.choice(BACKGROUNDS, count)[:, None], 10, axis=1)
    if subject is not None:
        tokens[:, [0, 1 + cell_index]] = 0.4 * tokens[:, :1] + subject
    return (tokens + 0.04 * random.normal(size=tokens.shape)).reshape(count, -1)


def test_a_background_without_the_subject_is_flagged():
    blank_embeddings = np.tile(BLANK, (4, 10))
    detector = ood_detection.fit_detector(
        make_embeddings(500, SUBJECT), blank_embeddings, LAYOUT, np.zeros(500)
    )
    assert detector.is_ood(make_embeddings(100)).all()
    assert not detector.is_ood(make_embeddings(100, SUBJECT)).any()
    off_center = make_embeddings(100, SUBJECT, cell_index=0)
    assert (detector.compute_subject_distances(off_center) < detector.subject_limit).all()


def test_a_rare_class_with_another_subject_is_not_flagged():
    embeddings = np.vstack([make_embeddings(8, RARE_SUBJECT), make_embeddings(1500, SUBJECT)])
    labels = np.repeat([1, 0], [8, 1500])
    detector = ood_detection.fit_detector(embeddings, np.tile(BLANK, (4, 10)), LAYOUT, labels)
    assert not detector.is_ood(make_embeddings(100, RARE_SUBJECT)).any()


def test_classes_that_are_backgrounds_are_not_flagged():
    embeddings = make_embeddings(500)
    labels = embeddings[:, :64].argmax(axis=1)
    detector = ood_detection.fit_detector(embeddings, np.tile(BLANK, (4, 10)), LAYOUT, labels)
    assert not detector.is_ood(make_embeddings(100)).any()


def test_a_format_3_detector_uses_the_residual_alone():
    (path,) = Path(__file__).with_name("stored").glob("3/runs/*/models/echo-pd/novelty.npz")
    stored = np.load(path)
    random = np.random.default_rng(0)
    embeddings = random.normal(size=(200, 3840))
    embeddings[:, stored["columns"]] = stored["mean"] + random.normal(
        scale=np.linspace(0, 0.2, 200)[:, None], size=(200, 768)
    )
    parts = embeddings[:, stored["columns"]].reshape(200, 2, 384)
    features = (parts / np.linalg.norm(parts, axis=2, keepdims=True)).reshape(200, -1) / 2**0.5
    centered, components = features - stored["mean"], stored["components"].astype(float)
    expected = (centered**2).sum(1) - ((centered @ components) ** 2).sum(1) > stored["limit"]
    assert 0 < expected.sum() < 200
    assert (ood_detection.OodDetector.load(path).is_ood(embeddings) == expected).all()


def test_a_detector_from_the_cache_keeps_its_orthonormal_components(shape_models):
    components = shape_models["vanilla"].ood_detector.components.astype(float)
    assert components.T @ components == pytest.approx(np.eye(components.shape[1]), abs=0.01)


def test_the_car_models_flag_faces_and_scenes_but_not_car_photos(
    real_data, converted_backbone, tmp_path
):
    if not (archive_path := real_data.parent / "suite" / "cue_pools.zip").exists():
        pytest.skip("The scenes are not beside TEST_DATA.")
    with zipfile.ZipFile(archive_path) as archive:
        table = pd.read_csv(archive.open("scenes.csv")).iloc[::2].groupby("label").head(5)
        scenes = [archive.extract(name, tmp_path) for name in table["path"]]
    faces = sorted((real_data / "utkface").iterdir())[::900]
    faces += sorted(real_data.glob("fairface/*.jpg"))[::12]
    car_photos = sorted(real_data.glob("car-photos/val/*/*"))[::4]
    embeddings = [trainer.embed(paths) for paths in (faces, scenes, car_photos)]
    for method in ("vanilla", "echoes", "active-pd", "echo-pd"):
        model = trainer.load_model(f"cars/{method}")
        face_rate, scene_rate, car_rate = (model.is_ood(rows).mean() for rows in embeddings)
        assert face_rate == 1
        assert scene_rate >= 0.9
        assert car_rate < 0.05


def test_a_face_model_gives_no_class_for_a_body(converted_backbone, tmp_path, monkeypatch):
    from trainer.encoders import faces, frames

    # The face detector's false positive rate on such images is about 1%. Here it is 100%.
    monkeypatch.setattr(faces, "find_faces", lambda image: [frames.get_default_frame(image)])
    for index, box in enumerate([(60, 230, 340, 510), (20, 300, 170, 450), (150, 330, 330, 510)]):
        load_portrait().crop(box).save(tmp_path / f"{index}.png")
    load_portrait().crop((135, 20, 315, 200)).save(tmp_path / "face.png")
    assert get_ood_flags("smiling/echo-pd", tmp_path) == [True, True, True, False]
