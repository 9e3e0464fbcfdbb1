"""`model.name = "hf:NAME"`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from fedsim.core.errors import InputError, blame_input
from fedsim.core.extras import import_extra
from fedsim.data.source import Tokenizer
from fedsim.data.spec import DataSpec
from fedsim.models.pretrained.hub import model_folder
from fedsim.models.pretrained.images import ImagePreprocessing
from fedsim.models.pretrained.source import PretrainedSource
from fedsim.models.source import Built

logger = logging.getLogger(__name__)

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel")
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_REMEDY = "Choose a model that transformers has built in: fedsim runs no code from the hub."
_PILLOW_BICUBIC = 3


class HuggingFace(PretrainedSource):
    """A model of transformers, from the hub or a folder, with its tokeniser or preprocessing.

    It gets a head for the data: for the class of a text or an image, or that of each token.
    """

    task: Literal["classification", "language-model"] | None = None
    """Left out: predicting the next token if the model was made for that, as GPT-2 was."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""

    def tokenizer(self) -> Tokenizer | None:
        folder, _ = model_folder(self.identifier, self.revision)
        if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            return None
        with _transformers() as library:
            own = library.AutoTokenizer.from_pretrained(folder, **_LOCAL)
            config = library.AutoConfig.from_pretrained(folder, **_LOCAL)
        longest = min(own.model_max_length, getattr(config, "max_position_embeddings", 10**9))
        padding = next(n for n in (own.pad_token_id, own.eos_token_id, 0) if n is not None)
        return Tokenizer(partial(_encode, own), padding, longest, self._predicts_next(config))

    def load(self, spec: DataSpec) -> Built:
        folder, origin = model_folder(self.identifier, self.revision)
        with _transformers() as library:
            config = library.AutoConfig.from_pretrained(folder, **_LOCAL)
            kind = self._kind(config, spec)
            if kind != "CausalLM":
                config.num_labels = spec.outputs
            if (tokenizer := self.tokenizer()) is not None:
                config.pad_token_id = tokenizer.padding
            config.use_cache = False
            module, report = getattr(library, f"AutoModelFor{kind}").from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **_LOCAL,
            )
            sees_images = kind == "ImageClassification"
            preprocessing = self._preprocessing(library, folder, spec) if sees_images else None
        if self.image_size and not sees_images:
            logger.warning("model.image_size has no effect: the data are no images.")
        if kind == "CausalLM" and module.loss_type is None:
            module.loss_type = "ForCausalLM"  # which it would take anyway, with a warning
        module.name_or_path = module.config.name_or_path = self.identifier  # for an adapter's file
        new = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        parts = tuple(sorted({name.rpartition(".")[0] for name in new}))
        return Built(module, origin, parts, preprocessing)

    def _predicts_next(self, config: Any) -> bool:
        if self.task is None:
            return any(name.endswith(_LANGUAGE_MODELS) for name in config.architectures or [])
        return self.task == "language-model"

    def _kind(self, config: Any, spec: DataSpec) -> str:
        if spec.kind == "image":
            return "ImageClassification"
        if spec.kind in ("table", "tensor") or spec.vocabulary:
            raise InputError(
                "model.name: a Hugging Face model takes images, or texts or token ids for its own "
                'tokeniser. For this data use "mlp", or a model of your own.'
            )
        if not spec.positions:
            if self.task == "language-model":
                raise InputError(
                    "model.task: a language model needs a target for each token, and this data has "
                    'one a sample. Give it texts, or set model.task = "classification".'
                )
            return "SequenceClassification"
        return "CausalLM" if self._predicts_next(config) else "TokenClassification"

    def _preprocessing(self, library: Any, folder: Path, spec: DataSpec) -> ImagePreprocessing:
        own = library.AutoImageProcessor.from_pretrained(folder, **_LOCAL)
        shorter = own.size.get("shortest_edge")
        crop = own.crop_size if getattr(own, "do_center_crop", False) else own.size
        size = crop.get("height") or shorter, crop.get("width") or shorter
        if (share := getattr(own, "crop_pct", None)) and shorter:
            shorter = int(shorter / share)
        mode = "bicubic" if own.resample == _PILLOW_BICUBIC else "bilinear"
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else ([0] * 3, [1] * 3)
        found = ImagePreprocessing(spec, size, shorter, mode, tuple(mean), tuple(std))
        return found.at(self.image_size)


def _encode(tokenizer: Any, text: str, length: int) -> list[int]:
    return list(tokenizer(text, truncation=True, max_length=length)["input_ids"])


@contextmanager
def _transformers() -> Iterator[Any]:
    """The library, without its bars and its reports of a new head."""
    library = import_extra("transformers", "model.name")
    level, had_bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        with blame_input("model.name: transformers cannot load it for this data", _REMEDY):
            yield library
    finally:
        library.logging.set_verbosity(level)
        if had_bars:
            library.logging.enable_progress_bar()
