"""Malicious and oversized input. Subprocesses run with limits on memory and CPU time."""

import gzip
import io
import json
import random
import shutil
import sys
import tarfile
import zipfile

import onnx
import pytest
from helpers import load_test_dataset, run_cli, run_evenhand, write_csv, write_noise
from PIL import Image
from test_images import encode_oversized_png

import trainer
from trainer.data.sources import uploads
from trainer.utils import limits
from trainer.utils.errors import EvenhandError

needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="The resource limits require Linux."
)


def set_resource_limits():
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def make_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members:
            archive.writestr(name, data)
    return content


def write_zip_bomb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.png", "w") as member,
    ):
        for _ in range(51):
            member.write(bytes(10 * limits.MEGABYTE))


def write_sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)


def write_table(path, value_counts):
    """Write a table whose label and bias columns have `value_counts` distinct values."""
    write_noise(path.with_name("a.png"), 0)
    rows = [
        ("a.png", *(index % count for count in value_counts)) for index in range(max(value_counts))
    ]
    write_csv(path, [("path", "label", "bias"), *rows])


OVERSIZED = {
    "bomb.zip": (write_zip_bomb, "bytes in the unpacked zip"),
    "bomb.xlsx": (write_zip_bomb, "once unpacked"),
    "huge.csv": (lambda path: write_sparse_file(path, 5000 * limits.MEGABYTE), "bytes in huge.csv"),
    "rows.csv": (
        lambda path: path.write_text("path,label,bias\n" + "a.png,1,0\n" * 1_000_001),
        "rows",
    ),
}


@needs_linux
@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_data_is_rejected_within_resource_limits(name, tmp_path):
    write, expected_message = OVERSIZED[name]
    write(tmp_path / name)
    result = run_evenhand(
        "train",
        tmp_path / name,
        "--bias",
        "bias",
        "--out",
        tmp_path / "out",
        preexec_fn=set_resource_limits,
    )
    assert result.returncode == 1
    assert "Too many" in result.stderr
    assert expected_message in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("value_counts", "expected_message"),
    [((1001, 2), "values in 'label'"), ((2, 51), "values in 'bias'"), ((1000, 6), "groups")],
)
def test_too_many_values_are_rejected(value_counts, expected_message, tmp_path):
    write_table(tmp_path / "t.csv", value_counts)
    result = run_cli("train", tmp_path / "t.csv", "--bias=bias", "--out", tmp_path / "out")
    assert result.returncode == 1
    assert "Too many" in result.stderr and expected_message in result.stderr
    assert not (tmp_path / "out").exists()


@needs_linux
def test_108_megapixels_are_accepted_and_larger_images_rejected(shape_models, tmp_path):
    Image.new("RGB", (12_000, 9_000), "orange").save(tmp_path / "a.jpg")
    (tmp_path / "b.png").write_bytes(encode_oversized_png(20_000, 20_000))
    write_sparse_file(tmp_path / "c.jpg", 5000 * limits.MEGABYTE)
    result = run_evenhand(
        "predict",
        shape_models["vanilla"].folder,
        tmp_path,
        "--json",
        preexec_fn=set_resource_limits,
    )
    photo, pixels, size = map(json.loads, result.stdout.splitlines())
    assert photo["label"] in ("disc", "square")
    assert "Too many pixels" in pixels["error"]
    assert "Too many bytes" in size["error"]


def make_symlink_member():
    member = zipfile.ZipInfo("link.png")
    member.external_attr = 0o120777 << 16
    return member


@pytest.mark.parametrize(
    "name",
    [
        "../out.png",
        "a/../../out.png",
        "..\\out.png",
        "/tmp/out.png",
        "C:\\out.png",
        make_symlink_member(),
    ],
)
def test_zip_path_traversal_is_rejected(name, home):
    with pytest.raises(EvenhandError, match=r"outside the upload|is a link"):
        uploads.save_upload([("data.zip", make_zip([("fine.png", b"x"), (name, b"x")]))])
    assert not list(home.parent.rglob("*.png"))


def test_corrupt_zip_leaves_no_files(home):
    content = make_zip([("a.png", b"first"), ("b.png", b"second")]).getvalue()
    for corrupt in (content[:60], content.replace(b"second", b"secxnd")):
        with pytest.raises(EvenhandError, match="damaged"):
            uploads.save_upload([("data.zip", io.BytesIO(corrupt))])
    assert list((home / "uploads").iterdir()) == []


@pytest.mark.parametrize("template", ["{}", "../../../secret.png", "..\\..\\..\\secret.png"])
def test_uploaded_table_cannot_read_outside_its_upload(template, home):
    path_cell = template.format(write_noise(home.parent / "secret.png", 0))
    directory = uploads.save_upload(
        [("labels.csv", io.BytesIO(f"path,label\n{path_cell},a\n".encode()))]
    )
    with pytest.raises(EvenhandError, match=r"row 2: .* points outside"):
        load_test_dataset(directory)


def test_symlink_outside_confine_to_is_rejected(tmp_path):
    write_noise(tmp_path / "data" / "a" / "0.png", 0)
    (tmp_path / "data" / "a" / "1.png").symlink_to(write_noise(tmp_path / "secret.png", 1))
    with pytest.raises(EvenhandError, match="points outside"):
        load_test_dataset(tmp_path / "data", confine_to=tmp_path / "data")


def test_model_files_cannot_reference_external_paths(shape_models, tmp_path):
    original = shape_models["vanilla"].folder
    head = shutil.copytree(original, tmp_path / "model") / "head.onnx"
    onnx.save(onnx.load(head), head, save_as_external_data=True, location="weights.bin")
    with pytest.raises(EvenhandError, match="refers to other files"):
        _ = trainer.load_model(head.parent).head
    head.unlink()
    head.symlink_to(original / "head.onnx")
    with pytest.raises(EvenhandError, match="leaves the model's directory"):
        _ = trainer.load_model(head.parent).head


def make_tar(name, member_type=tarfile.REGTYPE, size=0, link=""):
    """Return a gzipped tar with the header of the member `name` and no content."""
    member = tarfile.TarInfo(name)
    member.type, member.size, member.linkname = member_type, size, link
    return io.BytesIO(gzip.compress(member.tobuf()))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_tar("../out.png"), "outside the upload"),
        (make_tar("/out.png"), "outside the upload"),
        (make_tar("a.png", tarfile.SYMTYPE, link=".."), "is a link"),
        (make_tar("a.png", tarfile.LNKTYPE, link="../../b.png"), "outside the upload"),
        (make_tar("a.png", tarfile.FIFOTYPE), "a device"),
        (make_tar("a.png", size=10**9), "Too many bytes"),
        (make_tar("a.png", size=10), "cut short"),
        (io.BytesIO(b"words"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_tar_is_rejected_and_leaves_no_files(content, message, home):
    with pytest.raises(EvenhandError, match=message):
        uploads.save_upload([("data.tar.gz", content)])
    assert not list(home.parent.rglob("*.png"))


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
@pytest.mark.parametrize("corruption", ["cut", "overwritten"])
def test_late_tar_corruption_is_reported_for_each_codec(compression, corruption, home):
    buffer = io.BytesIO()
    member = tarfile.TarInfo("a.png")
    member.size = 1_200_000  # More than one block of each compression.
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        archive.addfile(member, io.BytesIO(random.Random(0).randbytes(member.size)))
    content = buffer.getvalue()[:1_000_000] + (b"\xff" * 300_000 if corruption != "cut" else b"")
    with pytest.raises(EvenhandError, match="damaged or cut short"):
        uploads.save_upload([(f"data.tar.{compression}", io.BytesIO(content))])
    assert not list(home.parent.rglob("*.png"))
