"""Building DINOv2-S as one ONNX graph with a dynamic image size, from timm's weights.

Importing PyTorch and tracing the model would take ten times as long. The tests compare the graph
with timm's forward pass.
"""

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file

from trainer.encoders import runtime
from trainer.encoders.base import GRID
from trainer.encoders.dinov2 import BLOCKS, MAX_SIZE, PATCH_SIZE, WIDTH
from trainer.encoders.onnx_graph import GraphBuilder
from trainer.utils.errors import EvenhandError

# Patches per axis of the pretrained position embedding.
_MAX_LENGTH = MAX_SIZE // PATCH_SIZE
_HEAD_COUNT, _HEAD_WIDTH = 6, 64
_PIXEL_MEAN, _PIXEL_STD = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def build_graph(weights_path: Path, features: str) -> bytes:
    """Return the serialized graph for `features`, a key of `BLOCKS`."""
    try:
        builder = _Builder(load_file(weights_path))
    except SafetensorError as error:
        message = f"{weights_path} is damaged ({error}). Delete it and try again."
        raise EvenhandError(message) from error
    builder.add_backbone(BLOCKS[features])
    opsets = [helper.make_opsetid("", runtime.OPSET)]
    return helper.make_model_gen_version(builder.graph, opset_imports=opsets).SerializeToString()


class _Builder(GraphBuilder):
    """Adds the layers of DINOv2-S. Constant scales are folded into the weights."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        super().__init__(helper.make_graph([], "dinov2", [], []), "dinov2/")
        self._weights = weights
        self.declare_input("image", ["batch", "size", "size", 3], TensorProto.UINT8)
        size = self.add_node("Shape", "image", start=1, end=2)
        # A one-element tensor: the number of patches per axis.
        self._length = self.add_node("Div", size, np.array([PATCH_SIZE]))

    def add_backbone(self, output_blocks: tuple[int, ...]) -> None:
        """Add the outputs `features`, from `output_blocks`, and `patches`, from the last block."""
        pooling, tokens, outputs = self._add_pooling_matrix(), self._add_tokens(), []
        for number in range(1, max(output_blocks) + 1):
            tokens = self._add_block(tokens, f"blocks.{number - 1}")
            if number in output_blocks:
                normed = self._add_norm(tokens, "norm")
                patches = self._add_slice(normed, 1, 1 + _MAX_LENGTH**2)
                outputs += [
                    self._add_slice(normed, 0, 1),
                    self.add_node("MatMul", pooling, patches),
                ]
        self.add_node("Flatten", self.add_node("Concat", *outputs, axis=1), output="features")
        self._add_reshape(patches, 0, self._length, self._length, WIDTH, output="patches")
        self.declare_output("features", ["batch", len(output_blocks) * (1 + GRID**2) * WIDTH])
        self.declare_output("patches", ["batch", "length", "length", WIDTH])

    def _add_tokens(self) -> str:
        """Add the class token and the patches' embeddings, each with its position's."""
        weights, length = self._weights, self._length
        pixels = self.add_node("Cast", "image", to=TensorProto.FLOAT)
        tiles = self._add_reshape(pixels, 0, length, PATCH_SIZE, length, 3 * PATCH_SIZE)
        tiles = self.add_node("Transpose", tiles, perm=[0, 1, 3, 2, 4])
        kernel = weights["patch_embed.proj.weight"].transpose(0, 2, 3, 1) / _PIXEL_STD
        bias = weights["patch_embed.proj.bias"] - (kernel * _PIXEL_MEAN).sum(axis=(1, 2, 3))
        rows = self._add_reshape(tiles, 0, -1, 3 * PATCH_SIZE**2)
        patches = self._add_linear(rows, kernel.reshape(WIDTH, -1), bias)

        resize = self._add_lookup(list(map(_make_resize_matrix, range(1, _MAX_LENGTH + 1))))
        positions = weights["pos_embed"][0, 1:].reshape(_MAX_LENGTH, -1)
        resized = self.add_node("MatMul", resize, positions)
        resized = self.add_node("MatMul", resize, self._add_reshape(resized, 0, -1, WIDTH))
        class_token = (weights["cls_token"] + weights["pos_embed"][:, :1])[0]
        offsets = self.add_node(
            "Concat", class_token, self._add_reshape(resized, -1, WIDTH), axis=0
        )
        padded = self.add_node("Pad", patches, np.array([0, 1, 0, 0, 0, 0]))
        return self.add_node("Add", padded, offsets)

    def _add_pooling_matrix(self) -> str:
        """Add the cells-by-patches matrix of an adaptive average pooling to GRID×GRID."""
        matrix = self._add_lookup(list(map(_make_pooling_matrix, range(1, _MAX_LENGTH + 1))))
        rows, columns = (
            self._add_reshape(matrix, *s) for s in ((-1, 1, GRID, 1), (1, -1, 1, GRID))
        )
        product = self._add_reshape(self.add_node("Mul", rows, columns), -1, GRID**2)
        return self.add_node("Transpose", product, perm=[1, 0])

    def _add_lookup(self, matrices: list[np.ndarray]) -> str:
        """Add the one of `matrices` that has a row per patch of an axis. The nth has n rows."""
        last = self.add_node("Sub", self._length, np.array([1]))
        start = self.add_node("Div", self.add_node("Mul", self._length, last), np.array([2]))
        end = self.add_node("Add", start, self._length)
        return self.add_node("Slice", np.vstack(matrices), start, end)

    def _add_block(self, tokens: str, name: str) -> str:
        def get_weight(key: str) -> np.ndarray:
            return self._weights[f"{name}.{key}"]

        def add_heads(weight: np.ndarray, bias: np.ndarray | None, order: list[int]) -> str:
            heads = self._add_linear(normed, weight, bias)
            heads = self._add_reshape(heads, 0, 0, _HEAD_COUNT, _HEAD_WIDTH)
            return self.add_node("Transpose", heads, perm=order)

        def add_residual(inputs: str, layer: str, scale: str, bias: np.ndarray) -> str:
            gamma = get_weight(f"{scale}.gamma")
            weight = get_weight(f"{layer}.weight") * gamma[:, None]
            return self.add_node("Add", tokens, self._add_linear(inputs, weight, bias * gamma))

        normed = self._add_norm(tokens, f"{name}.norm1")
        query, key, value = np.split(get_weight("attn.qkv.weight"), 3)
        # The key bias cancels in the softmax. The value bias is folded into the projection's.
        query_bias, _, value_bias = np.split(get_weight("attn.qkv.bias"), 3)
        queries = add_heads(query / _HEAD_WIDTH**0.5, query_bias / _HEAD_WIDTH**0.5, [0, 2, 1, 3])
        scores = self.add_node("MatMul", queries, add_heads(key, None, [0, 2, 3, 1]))
        attention = self.add_node("Softmax", scores, axis=-1)
        mixed = self.add_node("MatMul", attention, add_heads(value, None, [0, 2, 1, 3]))
        mixed = self._add_reshape(self.add_node("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, WIDTH)
        bias = get_weight("attn.proj.bias") + get_weight("attn.proj.weight") @ value_bias
        tokens = add_residual(mixed, "attn.proj", "ls1", bias)

        normed = self._add_norm(tokens, f"{name}.norm2")
        hidden = self._add_linear(normed, get_weight("mlp.fc1.weight"), get_weight("mlp.fc1.bias"))
        hidden = self.add_node("Gelu", hidden)
        return add_residual(hidden, "mlp.fc2", "ls2", get_weight("mlp.fc2.bias"))

    def _add_linear(self, inputs: str, weight: np.ndarray, bias: np.ndarray | None) -> str:
        product = self.add_node("MatMul", inputs, weight.T)
        return product if bias is None else self.add_node("Add", product, bias)

    def _add_norm(self, inputs: str, name: str) -> str:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return self.add_node("LayerNormalization", inputs, weight, bias, axis=-1, epsilon=1e-6)

    def _add_slice(self, tokens: str, start: int, end: int) -> str:
        return self.add_node("Slice", tokens, *np.array([[start], [end], [1]]))

    def _add_reshape(self, inputs: str, *shape: int | str, output: str = "") -> str:
        """Add a Reshape. In `shape`, 0 keeps a dimension, and a string names a computed one."""
        parts = [item if isinstance(item, str) else np.array([item]) for item in shape]
        computed = self.add_node("Concat", *parts, axis=0)
        return self.add_node("Reshape", inputs, computed, output=output)


def _make_resize_matrix(length: int) -> np.ndarray:
    """Return the matrix of an antialiased bicubic resize from `_MAX_LENGTH` rows to `length`."""
    identity = Image.fromarray(np.eye(_MAX_LENGTH, dtype=np.float32))
    return np.asarray(identity.resize((_MAX_LENGTH, length), Image.Resampling.BICUBIC))


def _make_pooling_matrix(length: int) -> np.ndarray:
    """Return the weight of each of `length` patches in each of the GRID cells that it overlaps."""
    patches, cells = np.arange(length)[:, None], np.arange(GRID)
    overlaps = (GRID * (patches + 1) > length * cells) & (GRID * patches < length * (cells + 1))
    return overlaps / overlaps.sum(axis=0)
