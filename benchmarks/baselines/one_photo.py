"""A full decode, and a ResNet-18 pass per answer: PHOTO COUNT. Prints the median seconds."""

import statistics
import sys
import timeit

import torch
from PIL import Image, ImageOps
from torchvision.models import ResNet18_Weights, resnet18


@torch.inference_mode()
def measure_seconds(photo: str, prediction_count: int) -> float:
    model, transform = resnet18(num_classes=2).eval(), ResNet18_Weights.DEFAULT.transforms()

    def predict() -> list[torch.Tensor]:
        pixels = transform(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"))
        return [model(pixels[None]) for _ in range(prediction_count)]

    return statistics.median(timeit.repeat(predict, number=1, repeat=7))


if __name__ == "__main__":
    print(measure_seconds(sys.argv[1], int(sys.argv[2])))
