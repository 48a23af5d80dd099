"""Exporting a PyTorch encoder of uint8 images to ONNX."""

import logging
import sys
import warnings
from contextlib import redirect_stdout

import torch
from torch import nn

from trainer.encoders import runtime
from trainer.encoders.onnx_graph import shrink_to_fit, strip_metadata
from trainer.utils.errors import EvenhandError


def trace_to_onnx(encoder: nn.Module, size: int) -> bytes:
    """Trace `encoder` on batches of `size` px. Return a graph from `image` to `features`."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                encoder.eval(),
                (torch.zeros(2, size, size, 3, dtype=torch.uint8),),
                input_names=["image"],
                output_names=["features"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=runtime.OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise EvenhandError(f"This network does not export to ONNX: {error.__cause__}") from error
    finally:
        logger.setLevel(previous_level)
    assert program is not None
    model = program.model_proto
    strip_metadata(model.graph)
    shrink_to_fit(model.graph, "This network")
    return model.SerializeToString()
