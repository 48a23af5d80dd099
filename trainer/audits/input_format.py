"""How an external model's images are resized and scaled, as its user states it."""

from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from trainer.encoders.preprocessing import NORMALISATIONS, Normalisation, pad_to_square
from trainer.utils.errors import EvenhandError
from trainer.utils.limits import MAX_IMAGE_SIZE
from trainer.utils.option_names import format_option

Resize = Literal["stretch", "crop", "pad", "face"]


class InputFormat(BaseModel):
    """The preprocessing parameters that a model's file does not record."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: int | None = Field(default=None, ge=1, le=MAX_IMAGE_SIZE)
    resize: Resize | None = None
    crop_share: float = Field(default=0.875, gt=0, le=1)
    normalise: Normalisation | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None
    bgr: bool = False

    def resize_image(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        """Return `image` at `size`, a width and a height. A face is already cropped."""
        if self.resize in ("pad", "face"):
            return Image.fromarray(pad_to_square(image, size[0]))
        box = None
        if self.resize == "crop":
            full = np.array(image.size)
            crop = min(full / size) * self.crop_share * np.array(size)
            box = (*np.maximum(full - crop, 0) / 2, *np.minimum((full + crop) / 2, full))
        return image.resize(size, Image.Resampling.BILINEAR, box)

    def get_scaling(self, channel_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and std of a float input, for pixels from 0 to 1."""
        mean, std = NORMALISATIONS[self.normalise] if self.normalise else (None, None)
        mean, std = self.mean or mean, self.std or std
        if not (mean and std):
            raise EvenhandError(
                f"The model takes floats. Say how they are scaled ({format_option('normalise')}): "
                f"{', '.join(NORMALISATIONS)}. Or give their mean and standard deviation "
                f"({format_option('mean and std')})."
            )
        if {len(mean), len(std)} - {1, channel_count}:
            raise EvenhandError(f"The mean and std need 1 or {channel_count} numbers each.")
        if max(*map(abs, mean), *std) > 2:
            raise EvenhandError("The mean and std are for pixels from 0 to 1. Divide them by 255.")
        return np.array(mean, np.float32), np.array(std, np.float32)
