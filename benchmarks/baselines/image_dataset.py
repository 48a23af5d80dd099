"""A table of images as a PyTorch data set."""

from collections.abc import Callable, Sequence

from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

_WORKERS = 2


class ImageDataset(Dataset):
    def __init__(self, paths: Sequence[str], transform: Callable[[Image.Image], Tensor]) -> None:
        self.paths, self.transform = paths, transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index

    def make_loader(self, batch_size: int, shuffle: bool = False) -> DataLoader:
        return DataLoader(self, batch_size, shuffle, num_workers=_WORKERS)
