"""Deciding whether two images show the same photo, by aligning them and comparing their detail.

Thumbnails give the alignment and reject most pairs. They cannot accept one: in fundus photos, for
example, the rim and the optic disc dominate a thumbnail. So the aligned images are compared again
at a higher resolution, where every region has the same weight whatever its contrast. Manufactured
parts share even their detail, so the shading must agree too.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trainer.data.imaging.scanning import THUMBNAIL_SIZE

# A crop or a rotation changes the border, so this many thumbnail pixels of it are not compared.
MARGIN = 4
_UPSCALE = 3
VERIFICATION_SIZE = _UPSCALE * THUMBNAIL_SIZE
_MIN_THUMBNAIL_CORRELATION, _MIN_VERIFIED_CORRELATION = 0.88, 0.85
# Thumbnails that correlate this well are compared without alignment first.
_MIN_UNALIGNED_CORRELATION = 0.995
# The RMS difference after a tone curve is fitted, as a fraction of the image's contrast.
_MAX_RESIDUAL = 0.1
# A search over crops and angles has more chances to fit two different images.
MAX_CROP_RESIDUAL = 0.05
# In grey levels. A thumbnail with less detail matches nothing.
_MIN_DETAIL = 1.0
# The standard deviation of `normalize_detail` below which an image is flat.
MIN_NORMALIZED_DETAIL = 0.1
_CROP_FRACTIONS, _ANGLES = (1, 0.88, 0.77, 0.68), (0, -12, 12, -24, 24)


class Alignment(NamedTuple):
    """How the centre of one square greyscale image maps into another."""

    is_swapped: bool
    """Whether the second image is the one that is transformed."""
    orientation: int
    crop_fraction: float
    angle: float
    warp: np.ndarray
    """The 2×3 affine map from `extract_template`'s pixels to the other thumbnail's."""

    def extract_template(self, image: np.ndarray) -> np.ndarray:
        """Scale, rotate and orient `image`, whose size is a multiple of `THUMBNAIL_SIZE`."""
        import cv2

        scale = len(image) // THUMBNAIL_SIZE
        crop_size = round(self.crop_fraction * THUMBNAIL_SIZE)
        size, margin = scale * crop_size, scale * (crop_size // 8)
        if self.crop_fraction < 1:
            image = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
        if self.angle:
            rotation = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, self.angle, 1)
            image = cv2.warpAffine(image, rotation, (size, size), flags=cv2.INTER_CUBIC)
        return apply_orientation(image[None], self.orientation)[0, margin:-margin, margin:-margin]


def apply_orientation(images: np.ndarray, orientation: int) -> np.ndarray:
    """Apply one of the eight symmetries of a square to a batch. From 4 on, they mirror it."""
    mirrored = images[:, :, ::-1] if orientation >= 4 else images
    return np.rot90(mirrored, orientation % 4, axes=(1, 2))


def align_oriented(thumbnails: np.ndarray, orientation: int) -> Alignment | None:
    """Align two greyscale `thumbnails` that differ by `orientation` and a small affine map."""
    initial = Alignment(False, orientation, 1, 0, _make_translation((MARGIN, MARGIN)))
    return _refine_alignment(thumbnails, initial)


def align_cropped(thumbnails: np.ndarray) -> Alignment | None:
    """Align two greyscale `thumbnails` by template matching at several scales and angles."""
    import cv2

    fits = []
    grid = itertools.product((False, True), (0, 4), _CROP_FRACTIONS, _ANGLES)
    for is_swapped, orientation, crop_fraction, angle in grid:
        initial = Alignment(is_swapped, orientation, crop_fraction, angle, np.empty(0))
        source, target = thumbnails[::-1] if is_swapped else thumbnails
        scores = cv2.matchTemplate(target, initial.extract_template(source), cv2.TM_CCOEFF_NORMED)
        _, score, _, corner = cv2.minMaxLoc(scores)
        fits.append((score, initial._replace(warp=_make_translation(corner))))
    return _refine_alignment(thumbnails, max(fits, key=lambda fit: fit[0])[1])


def match_images(
    thumbnails: np.ndarray, orientation: int, load: Callable[[], Sequence[np.ndarray]]
) -> bool:
    """Whether two images match. `load` is called only if their greyscale `thumbnails` do."""
    first, second = apply_orientation(thumbnails, orientation)[0], thumbnails[1]
    # The alignment diverges on some images of parallel lines, and most copies do not need it.
    correlation = _compute_correlation(first - first.mean(), second - second.mean())
    if correlation > _MIN_UNALIGNED_CORRELATION:
        images = load()
        if _compare_aligned(apply_orientation(images[0][None], orientation)[0], images[1]):
            return True
    alignment = align_oriented(thumbnails, orientation)
    return alignment is not None and verify_alignment(load(), alignment)


def verify_alignment(
    images: Sequence[np.ndarray], alignment: Alignment, max_residual: float = _MAX_RESIDUAL
) -> bool:
    """Whether two greyscale `images` of `VERIFICATION_SIZE` agree under `alignment`."""
    source, target = images[::-1] if alignment.is_swapped else images
    template, warp = alignment.extract_template(source), alignment.warp.copy()
    # A thumbnail pixel's centre lies at the centre of its block of upscaled pixels.
    warp[:, 2] = _UPSCALE * warp[:, 2] + (_UPSCALE - 1) / 2 * (1 - warp[:, :2].sum(axis=1))
    aligned = _register(template, target, warp)
    return aligned is not None and _compare_aligned(template, aligned, max_residual=max_residual)


def normalize_detail(image: np.ndarray, sigma: float) -> np.ndarray:
    """Band-pass `image` at `sigma` pixels, and divide it by its local contrast."""
    import cv2

    detail = cv2.GaussianBlur(image, (0, 0), sigma) - cv2.GaussianBlur(image, (0, 0), 2 * sigma)
    # The constant keeps the rounding noise of flat regions from being amplified.
    return detail / np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 2 * sigma) + 0.25)


def _compare_aligned(*images: np.ndarray, max_residual: float = _MAX_RESIDUAL) -> bool:
    """Return whether two aligned `images` agree in detail and, up to a tone curve, in shading."""
    import cv2

    details = [normalize_detail(image, sigma=1.2) for image in images]
    is_flat = min(detail.std() for detail in details) < MIN_NORMALIZED_DETAIL
    if is_flat or _compute_correlation(*details) < _MIN_VERIFIED_CORRELATION:
        return False
    blurred = [cv2.GaussianBlur(image, (0, 0), 1.5)[::2, ::2].ravel() for image in images]
    for source, target in (blurred, blurred[::-1]):  # A curve that clips has no inverse.
        powers = np.vander((source - source.mean()) / 128, 3)
        residuals = target - powers @ np.linalg.lstsq(powers, target)[0]
        if residuals.std() < max_residual * target.std():
            return True
    return False


def _refine_alignment(thumbnails: np.ndarray, alignment: Alignment) -> Alignment | None:
    """Optimise `alignment.warp` in place. Return None unless the thumbnails' detail then agrees."""
    import cv2

    source, target = thumbnails[::-1] if alignment.is_swapped else thumbnails
    template = alignment.extract_template(source)
    aligned = _register(template, target, alignment.warp)
    if aligned is None:
        return None
    details = [image - cv2.blur(image, (3, 3)) for image in (template, aligned)]
    has_detail = min(detail.std() for detail in details) > _MIN_DETAIL
    is_match = has_detail and _compute_correlation(*details) > _MIN_THUMBNAIL_CORRELATION
    return alignment if is_match else None


def _register(template: np.ndarray, image: np.ndarray, warp: np.ndarray) -> np.ndarray | None:
    """Optimise `warp` in place, and return the region of `image` that matches `template`."""
    import cv2

    with suppress(cv2.error):  # Raised when the optimisation diverges.
        criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 2e-3)
        mask = np.ones(image.shape, np.uint8)
        cv2.findTransformECC(template, image, warp, cv2.MOTION_AFFINE, criteria, mask, 3)
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, warp, template.shape, None, flags, cv2.BORDER_REPLICATE)
    return None


def _make_translation(corner: Sequence[int]) -> np.ndarray:
    return np.array([[1, 0, corner[0]], [0, 1, corner[1]]], np.float32)


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    norm = np.linalg.norm(first) * np.linalg.norm(second)
    return float(np.vdot(first, second) / max(norm, 1e-12))
