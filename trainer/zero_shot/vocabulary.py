"""The candidate phrases for naming a finding, and their embeddings."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from trainer.encoders.patches import normalize_vectors
from trainer.utils import limits
from trainer.utils.progress import Progress
from trainer.zero_shot import image_text

EMBEDDINGS_FILE = Path(__file__).with_suffix(".safetensors")

_USER_TOPIC = "Your phrase"
_MAX_USER_PHRASES = 2000


class Vocabulary(NamedTuple):
    """Each field has one entry per phrase."""

    topics: list[str]
    phrases: list[str]
    embeddings: np.ndarray


def list_shipped_phrases() -> list[tuple[str, str]]:
    """Return the (topic, phrase) pairs of vocabulary.toml."""
    by_topic = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return [(topic, phrase) for topic, phrases in by_topic.items() for phrase in phrases]


def load_vocabulary(user_phrases: Sequence[str], progress: Progress) -> Vocabulary:
    """Return the shipped phrases and then `user_phrases`, each "phrase" or "topic: phrase"."""
    limits.check_limit(len(user_phrases), _MAX_USER_PHRASES, "phrases")
    parsed = (map(str.strip, line.rpartition(":")) for line in user_phrases)
    user_entries = [(topic or _USER_TOPIC, phrase) for topic, _, phrase in parsed if phrase]
    embeddings = normalize_vectors(load_file(EMBEDDINGS_FILE)["phrases"].astype(np.float32))
    if user_entries:
        user_embeddings = image_text.embed_phrases([phrase for _, phrase in user_entries], progress)
        embeddings = np.vstack([embeddings, user_embeddings])
    topics, phrases = zip(*list_shipped_phrases(), *user_entries, strict=True)
    return Vocabulary(list(topics), list(phrases), embeddings)
