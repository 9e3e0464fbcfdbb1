"""What the downloadable image data sets have in common."""

from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

import torch

from fedsim.core.errors import InputError
from fedsim.core.locations import cache_folder
from fedsim.data.download import download
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec, Scaling


class PublishedImages(DataSource):
    path: Path | None = None
    """The folder with the published files. Left out: they are downloaded into the cache."""
    merge_test: bool | None = None
    """Whether the published test images join the training ones. `test_fraction` then applies."""

    cache_name: ClassVar[str]
    url: ClassVar[str]
    checksums: ClassVar[dict[str, str]]
    classes: ClassVar[tuple[str, ...]]

    @abstractmethod
    def read(self, folder: Path) -> tuple[Samples, Samples] | None:
        """The training and test samples, or None if `folder` lacks some of the files."""

    def load(self, wanted: Wanted) -> RawData:
        folder = self.path or cache_folder(self.cache_name)
        found = self.read(folder)
        if found is None and self.path is None:
            download(self.url, self.checksums, folder)
            found = self.read(folder)
        if found is None:
            raise InputError(
                f"data.path: {folder} does not hold {', '.join(self.checksums)}. Put them there "
                f"(from {self.url}), or leave data.path out to download them. For images in a "
                'folder for each class, use data.name = "folder".'
            )
        train, test = found
        spec = DataSpec(
            kind="image",
            input_shape=tuple(train.inputs.shape[1:]),
            classes=self.classes,
            input_scaling=Scaling(divisor=255),
        )
        if self.merge_test:
            merged = map(torch.cat, zip(train.tensors, test.tensors, strict=True))
            return RawData(spec, Samples(*merged))
        return RawData(spec, train, test)
