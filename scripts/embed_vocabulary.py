"""Recompute the embeddings of the shipped phrases: python -m scripts.embed_vocabulary"""

import hashlib

import numpy as np
from safetensors.numpy import save_file

from trainer.utils.progress import TerminalProgress
from trainer.zero_shot import image_text, vocabulary


def hash_phrases(phrases: list[str]) -> str:
    return hashlib.sha256("\n".join(phrases).encode()).hexdigest()


if __name__ == "__main__":
    phrases = [phrase for _, phrase in vocabulary.list_shipped_phrases()]
    embeddings = image_text.embed_phrases(phrases, TerminalProgress())
    metadata = {"model": image_text.NAME, "phrases": hash_phrases(phrases)}
    save_file({"phrases": embeddings.astype(np.float16)}, vocabulary.EMBEDDINGS_FILE, metadata)
