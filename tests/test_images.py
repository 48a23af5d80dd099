"""Decoding common image formats, orientations, colour profiles and damaged files."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from helpers import encode_image, load_portrait
from PIL import Image, ImageCms

import trainer
from trainer.data.imaging.image_io import load_image
from trainer.data.sources import demo
from trainer.encoders.preprocessing import PADDING, Preprocessing
from trainer.utils.errors import ImageError

pillow_heif.register_heif_opener()  # To write the test files.

REFERENCE = load_portrait().crop((100, 0, 400, 240))
GREY = REFERENCE.convert("L")
PREPROCESSING = Preprocessing(framing="whole", size=126)
# What a camera stores, for each EXIF orientation, so that the image shows upright.
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def encode_with_orientation(image, orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_image(
        image.transpose(TRANSPOSE_BY_ORIENTATION[orientation]), format, exif=exif.tobytes()
    )


def encode_with_swapped_channels(image):
    """Swap red and blue in `image`, and attach an ICC profile that swaps them back."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    return encode_image(Image.merge("RGB", image.split()[::-1]), icc_profile=profile)


def encode_variants(image):
    return {
        "progressive": encode_image(image, "JPEG", progressive=True, quality=98, subsampling=0),
        "cmyk": encode_image(image.convert("CMYK"), "JPEG", quality=98),
        "mpo": encode_image(
            image, "MPO", save_all=True, append_images=[image.rotate(90)], quality=98
        ),
        "palette": encode_image(image.quantize(256)),
        "opaque alpha": encode_image(image.convert("RGBA")),
        "webp": encode_image(image, "WEBP", lossless=True),
        "avif": encode_image(image, "AVIF", quality=98, subsampling="4:4:4"),
        "heic": encode_image(image, "HEIF", quality=98),
        "tiff": encode_image(image, "TIFF", compression="tiff_lzw"),
        "bmp": encode_image(image, "BMP"),
        "gif": encode_image(image, "GIF", save_all=True, append_images=[image.rotate(90)]),
        "profile": encode_with_swapped_channels(image),
        "broken profile": encode_image(image, icc_profile=b"not a profile"),
    }


def compute_mean_error(content, expected):
    actual_pixels, expected_pixels = (
        PREPROCESSING.extract_crops(file)[0].astype(int)
        for file in (content, encode_image(expected))
    )
    return np.abs(actual_pixels - expected_pixels).mean()


@pytest.mark.parametrize(
    ("variant", "content"), encode_variants(REFERENCE).items(), ids=lambda value: str(value)[:14]
)
def test_each_encoding_decodes_to_the_reference_pixels(variant, content):
    assert compute_mean_error(content, REFERENCE) < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", TRANSPOSE_BY_ORIENTATION)
def test_exif_rotation_is_applied_once(format, orientation):
    assert (
        compute_mean_error(encode_with_orientation(REFERENCE, orientation, format), REFERENCE) < 4
    )


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("i4", 65535, "TIFF"), ("f4", 1, "TIFF")],
)
def test_high_bit_depth_images_keep_their_brightness(dtype, white, format):
    image = Image.fromarray((np.asarray(GREY) / 255 * white).astype(dtype))
    assert compute_mean_error(encode_image(image, format), GREY) < 0.1


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_become_white(mode):
    alpha = Image.new("L", GREY.size, 255)
    alpha.paste(0, (0, 0, 150, 240))
    image = Image.merge("LA", (GREY, alpha)).convert("RGBA")
    image = image.quantize(256) if mode == "P" else image.convert(mode)
    expected = Image.composite(GREY, Image.new("L", GREY.size, 255), alpha)
    assert compute_mean_error(encode_image(image), expected) < 2


def test_a_wide_image_is_padded_and_keeps_its_aspect_ratio():
    pixels = PREPROCESSING.extract_crops(encode_image(Image.new("RGB", (600, 200), "red")))[0]
    assert (pixels[42:84] == (255, 0, 0)).all()
    assert (pixels[:42] == PADDING).all()


def test_each_encoding_gives_the_same_prediction_whatever_its_extension(demo_models, tmp_path):
    image = demo.draw_shape("disc", "dots", "blue", seed=7).resize((336, 336))
    for name, content in ({"a reference": encode_image(image)} | encode_variants(image)).items():
        (tmp_path / f"{name}.{'txt' if name == 'heic' else 'png'}").write_bytes(content)
    expected, *others = trainer.predict(demo_models["active-pd"], tmp_path)
    assert len(others) == 13
    for record in others:
        assert record["probabilities"] == pytest.approx(expected["probabilities"], abs=0.1), record


def encode_oversized_png(width, height):
    """Return a 1×1 PNG whose header declares `width` by `height` pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    small = encode_image(Image.new("RGB", (1, 1)))
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"just words", "Not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "Not an image"),
        *(
            (encode_image(REFERENCE, format)[:2000], "cut short")
            for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "HEIF")
        ),
        (encode_oversized_png(16_000, 16_000), "Too many pixels"),
        (encode_oversized_png(90_000, 90_000), "Too many pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_raises_an_error_with_its_cause(content, cause):
    with pytest.raises(ImageError, match=cause):
        load_image(content, 256)
