"""The images that one browser session has uploaded. They are held in memory only."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched

import numpy as np
import streamlit as st

from streamlit_app import upload_errors
from streamlit_app.progress import PageProgress
from trainer.data.imaging.image_io import encode_data_url
from trainer.encoders.preprocessing import Preprocessing
from trainer.models import heat_maps
from trainer.models.model import Model
from trainer.models.prediction import Prediction, predict_embedding, require_crops
from trainer.utils import limits
from trainer.utils.errors import ImageError
from trainer.utils.parallel import map_with_prefetch


@dataclass(eq=False)
class Crop:
    """A preprocessed model input, with its embeddings cached per encoder."""

    pixels: np.ndarray
    _embeddings: dict[Hashable, np.ndarray] = field(default_factory=dict)
    _occluded_embeddings: dict[Hashable, np.ndarray] = field(default_factory=dict)

    def is_embedded(self, model: Model) -> bool:
        return model.encoder.key in self._embeddings

    def get_embeddings(self, model: Model) -> np.ndarray:
        if not self.is_embedded(model):
            _embed_crops([self], model)
        return self._embeddings[model.encoder.key]

    def get_occluded_embeddings(self, model: Model) -> np.ndarray:
        key = model.encoder.key
        if key not in self._occluded_embeddings:
            self._occluded_embeddings[key] = heat_maps.embed_occlusions(model, self.pixels)
        return self._occluded_embeddings[key]

    def predict(self, model: Model) -> Prediction:
        return predict_embedding(model, self.get_embeddings(model))

    @cached_property
    def thumbnail(self) -> str:
        return encode_data_url(self.pixels[::2, ::2])


@dataclass(eq=False)
class SessionImage:
    """An encoded image with its cached crops. `face` is the index of the selected crop.

    A file that never reached the server has no `content`, and an `upload_error`.
    """

    name: str
    content: bytes = field(repr=False)
    face: int = 0
    upload_error: str = ""
    _crops: dict[Preprocessing, list[Crop] | str] = field(default_factory=dict, repr=False)

    def get_crops(self, model: Model) -> list[Crop] | str:
        """Return the inputs for `model` (the whole image, or each face), or an error message."""
        if self.upload_error:
            return self.upload_error
        preprocessing = model.card.preprocessing
        if preprocessing not in self._crops:
            try:
                arrays = require_crops(self.content, preprocessing)
                self._crops[preprocessing] = [Crop(pixels) for pixels in arrays]
            except ImageError as error:
                self._crops[preprocessing] = str(error)
        return self._crops[preprocessing]

    def get_crop(self, model: Model) -> Crop | None:
        """Return the selected input for `model`, or None if preprocessing failed."""
        crops = self.get_crops(model)
        return None if isinstance(crops, str) else crops[self.face % len(crops)]

    def is_processed(self, model: Model) -> bool:
        """Return whether the input for `model` is embedded, or is known to be unusable."""
        if model.card.preprocessing not in self._crops:
            return bool(self.upload_error)
        crop = self.get_crop(model)
        return crop is None or crop.is_embedded(model)


def collect_images() -> list[SessionImage]:
    """Show the uploader and the camera, and return the session's images, newest first."""
    images = st.session_state.setdefault("images", [])
    # `_store_uploads` moves the files to the session, then changes the key to clear the widget.
    batch = st.session_state.setdefault("upload_batch", 0)
    key = f"uploads/{batch}"
    with st.container(horizontal=True, vertical_alignment="center", key="image-sources"):
        st.file_uploader(
            "Try your own images",
            accept_multiple_files=True,
            key=key,
            max_upload_size=limits.MAX_IMAGE_BYTES // limits.MEGABYTE,
            on_change=_store_uploads,
            args=(key,),
            help="They stay in this session's memory, and are never written to disk.",
        )
        # The watcher keeps its failures when the uploader is replaced, so none is lost in between.
        failures = upload_errors.watch_uploader("image-sources", is_cumulative=True)
        seen_ids = st.session_state.setdefault("seen_upload_failures", set())
        images += [
            SessionImage(failure.name, b"", upload_error=f"Not uploaded. {failure.reason}")
            for failure in failures
            if failure.id not in seen_ids
        ]
        seen_ids.update(failure.id for failure in failures)
        uses_camera = st.toggle("Use the camera")
        if images:
            st.button("Clear images", on_click=images.clear)
    if uses_camera:
        key = f"camera/{batch}"
        st.camera_input("Camera", key=key, on_change=_store_uploads, args=(key,), width=480)
    return images


@st.cache_resource(max_entries=20, show_spinner=False)
def get_shared_image(name: str, content: bytes) -> SessionImage:
    """Return an image whose embeddings all sessions share. Never use it for an upload."""
    return SessionImage(name, content)


def embed_images(images: list[SessionImage], model: Model) -> None:
    """Crop and embed, in batches, those of `images` that are not yet processed for `model`."""
    if pending := [image for image in images if not image.is_processed(model)]:
        with PageProgress() as progress:
            progress.start_stage("Looking at images", len(pending))
            crops = map_with_prefetch(lambda image: image.get_crop(model), pending)
            for batch in batched(crops, model.feed_size):
                if valid_crops := [crop for crop in batch if crop]:
                    _embed_crops(valid_crops, model)
                progress.advance(len(batch))


def _embed_crops(crops: list[Crop], model: Model) -> None:
    embeddings = model.encoder.encode(np.stack([crop.pixels for crop in crops]))
    for crop, embedding in zip(crops, embeddings, strict=True):
        crop._embeddings[model.encoder.key] = embedding


def _store_uploads(widget_key: str) -> None:
    value = st.session_state.get(widget_key) or []
    files = value if isinstance(value, list) else [value]
    # A rerun that the browser sent before the widget was replaced still carries its files.
    if not widget_key.endswith(f"/{st.session_state.upload_batch}"):
        return
    st.session_state.images[:0] = [SessionImage(file.name, file.getvalue()) for file in files]
    st.session_state.upload_batch += 1
