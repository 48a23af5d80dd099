"""Face detection, alignment, and the metrics and transforms of face models."""

import math

import numpy as np
import pytest
from helpers import draw_two_faces, encode_image, load_portrait, write_csv
from hypothesis import given
from hypothesis import strategies as st
from pages import get_visible_text, open_app, rerun, set_widget
from PIL import Image
from sklearn.datasets import load_sample_image

import trainer
from streamlit_app.session_images import SessionImage
from trainer.encoders import faces
from trainer.encoders.faces import find_faces
from trainer.encoders.frames import Frame, crop_frame

pytestmark = pytest.mark.usefixtures("converted_backbone")

EYES = np.array([[203.5, 101.0], [246.5, 103.5]])
CELEBA_EYES = (np.array([[70.7, 112], [108.2, 112]]) - (9, 38)) / 160


def map_to_frame(frame, eyes):
    return np.array([frame.compute_offset(Frame(x, y, 1))[:2] for x, y in eyes]) + 0.5


@pytest.mark.parametrize(("degrees", "scale"), [(0, 1), (0, 5), (25, 1), (-25, 2)])
def test_a_detected_face_is_aligned_as_in_celeba(degrees, scale):
    image = load_portrait().rotate(degrees, Image.Resampling.BICUBIC).resize((512 * scale,) * 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    eyes = ((EYES - 256) @ np.array([[cos, -sin], [sin, cos]]) + 256) * scale
    (frame,) = find_faces(image)
    assert map_to_frame(frame, eyes) == pytest.approx(CELEBA_EYES, abs=0.05)


def test_faces_are_sorted_largest_first():
    large, small = find_faces(draw_two_faces())
    assert large.x < 512 < small.x


@pytest.mark.parametrize("scale", [1, 2])
def test_an_aligned_crop_keeps_the_default_frame(scale):
    crop = load_portrait().crop((122, -27, 327, 224)).resize((178 * scale, 218 * scale))
    assert find_faces(crop) == [Frame(89 * scale, 118 * scale, 160 * scale)]


def test_a_face_crop_is_accepted_when_the_cascade_misses(monkeypatch):
    monkeypatch.setattr(faces, "_propose_frames", lambda *_: [])
    assert len(find_faces(load_portrait().crop((170, 65, 280, 175)))) == 1


@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg", "checkerboard"])
def test_images_without_a_face_give_no_detection(name):
    checkerboard = np.uint8(255 * ((np.indices((200, 200)) // 25).sum(axis=0) % 2))
    pixels = checkerboard if name == "checkerboard" else load_sample_image(name)
    assert find_faces(Image.fromarray(pixels).convert("RGB")) == []


@given(st.tuples(*[st.floats(-1, 1)] * 4))
def test_compute_offset_inverts_apply_offset(offset):
    frame = Frame(30, 70, 50, 0.4)
    assert frame.compute_offset(frame.apply_offset(*offset)) == pytest.approx(offset, abs=1e-9)


def test_a_rotated_frame_crops_the_rotated_image():
    rotated = crop_frame(load_portrait(), Frame(256, 256, 512, math.pi / 2), 512)
    assert np.abs(rotated.astype(int) - np.rot90(np.asarray(load_portrait()))).max() <= 1


def test_face_metrics_match_predict(tmp_path):
    off_center = Image.new("RGB", (178, 218), "grey")
    off_center.paste(load_portrait().crop((150, 30, 300, 190)).resize((75, 80)))
    images = [off_center, Image.new("RGB", (178, 218), "tan"), Image.new("RGB", (90, 90), "navy")]
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    model = trainer.load_model("smiling/vanilla")
    record, *errors = trainer.predict(model, paths)
    assert all("error" in record for record in errors)

    smiling = model.target.values[1]
    rows = [("path", model.target.name), *((path, smiling) for path in paths)]
    table, probability = write_csv(tmp_path / "faces.csv", rows), record["probabilities"][smiling]
    # Thresholds above and below the served probability bracket the one that was measured.
    log_odds = math.log(probability / (1 - probability))
    for offset, expected_accuracy in ((-0.05, 1), (0.05, 0)):
        metrics = trainer.evaluate(model, table, threshold=1 / (1 + math.exp(-log_odds - offset)))
        assert (metrics.count, metrics.unanswered, metrics.accuracy) == (1, 2, expected_accuracy)
    assert ("no_face", 2) in [(issue.kind, issue.count) for issue in metrics.data_issues]


def record_detections(monkeypatch):
    """Return a list to which every later face detection appends its image."""
    images = []
    monkeypatch.setattr(
        faces, "find_faces", lambda image: images.append(image) or find_faces(image)
    )
    return images


def test_stress_transforms_the_face_crop(tmp_path, monkeypatch):
    draw_two_faces().save(tmp_path / "group.png")
    detections = record_detections(monkeypatch)
    result = trainer.stress("smiling/vanilla", tmp_path)
    assert (len(result.edits), len(detections)) == (21, 1)


def test_try_transforms_the_selected_face(monkeypatch):
    app = open_app(task="smiling")
    image = SessionImage("group", encode_image(draw_two_faces()), face=1)
    app.session_state.images = [image]
    rerun(app)
    detections = record_detections(monkeypatch)
    assert "Flipped" not in get_visible_text(set_widget(app, "Edit", "crop-taller").main)
    assert not detections
    ((preprocessing, after),) = app.session_state.transformed_crops[1].items()
    before = preprocessing.extract_crops(image.content)[1]
    assert (after.pixels[:, 18:-18] == before[:, 18:-18]).all()
