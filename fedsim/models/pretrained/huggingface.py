"""`model.name = "hf:NAME"`."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.core.errors import InputError, abridge, blame_input
from fedsim.core.extras import import_extra
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.data.tokenizer import Tokenizer
from fedsim.models.pretrained import heads
from fedsim.models.pretrained.adapter_base import BASE, redirect_to_base
from fedsim.models.pretrained.hub import model_folder
from fedsim.models.pretrained.images import ImagePreprocessing
from fedsim.models.pretrained.source import PretrainedSource
from fedsim.models.saved_adapter import saving_adapter
from fedsim.models.source import Built

logger = logging.getLogger(__name__)

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_REMEDY = "Choose a model that transformers has built in: fedsim runs no code from the hub."
_PILLOW_BICUBIC = 3


class HuggingFace(PretrainedSource):
    """A model of transformers, from the hub or a folder, with its tokeniser or preprocessing.

    It gets a head for the data: for the class or score of a text or an image, for the class of
    each token, or its own as a language model.
    """

    task: heads.Task | None = None
    """Left out: "language-model" if the model was made to write text, as GPT-2 and T5 were.
    "classification" gives a head for the data's labels or scores."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""

    def tokenizer(self) -> Tokenizer | None:
        folder, _ = model_folder(self.identifier, self.revision)
        if not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            return None
        config = self._config()
        is_language_model = self.task == "language-model" if self.task else heads.generates(config)
        with _transformers() as library:
            own = library.AutoTokenizer.from_pretrained(folder, **_LOCAL)
            task = heads.language_task(library, config) if is_language_model else None
        longest = min(own.model_max_length, getattr(config, "max_position_embeddings", 10**9))
        return Tokenizer(own, longest, task)

    def classes(self) -> tuple[str, ...]:
        return heads.classes_of(self._config())

    def make(self, spec: DataSpec, start: SampleStore | dict[str, Tensor]) -> Built:
        built = self.load(spec, start if isinstance(start, dict) else None)
        built.module.train()
        if not isinstance(start, dict):
            self._mention_other_classes(heads.classes_of(built.module.config))
        return built

    def load(self, spec: DataSpec, stored: Collection[str] | None = None) -> Built:
        """A run that has begun keeps the head whose tensors it has `stored`."""
        folder, origin = model_folder(self.identifier, self.revision)
        config, tokenizer = self._config(), self.tokenizer()
        _require_same_tokenizer(spec, tokenizer)
        has_classifier = any("classifier." in name for name in stored or ())
        with _transformers() as library:
            head = heads.head_for(
                library, config, spec, "classification" if has_classifier else self.task
            )
            classifies = head not in heads.LANGUAGE_HEADS.values()
            if classifies:
                heads.name_outputs(config, spec)
            config.use_cache = False
            module, report = getattr(library, f"AutoModelFor{head}").from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **_LOCAL,
            )
            sees_images = head == "ImageClassification"
            preprocessing = self._preprocessing(library, folder, spec) if sees_images else None
            if tokenizer is not None and not sees_images:
                _fit_to_tokenizer(module, tokenizer)
        if self.image_size and not sees_images:
            logger.warning("model.image_size has no effect: the data are no images.")
        if head == "CausalLM" and module.loss_type is None:
            module.loss_type = "ForCausalLM"  # which it would take anyway, with a warning
        module.name_or_path = module.config.name_or_path = self.identifier  # for an adapter's file
        new = [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]
        parts = {name.rpartition(".")[0] for name in new}
        trained = tuple(sorted({*parts, *heads.classifier_layers(module, stored)}))
        description = type(module).__name__ + f", with new {abridge(sorted(parts))}" * bool(parts)
        return Built(module, origin, trained, preprocessing, description)

    def save_adapter(self, module: Any, folder: Path) -> None:
        """With the tokeniser, and the configuration that names the classes."""
        module.active_peft_config.revision = self.revision
        with saving_adapter(module, folder) as written:
            module.config.save_pretrained(written / BASE)
            if (tokenizer := self.tokenizer()) is not None:
                own = tokenizer.own
                own.pad_token = own.convert_ids_to_tokens(tokenizer.padding)
                own.save_pretrained(written)
            if heads.differs_from(self._config(), module.get_base_model()):
                redirect_to_base(model_folder(self.identifier, self.revision)[0], written, folder)

    def _config(self) -> Any:
        folder, _ = model_folder(self.identifier, self.revision)
        with _transformers() as library:
            return library.AutoConfig.from_pretrained(folder, **_LOCAL)

    def _mention_other_classes(self, outputs: tuple[str, ...]) -> None:
        known = self.classes()
        if known and known != outputs:
            logger.warning(
                "model.name: its head was trained for %s, and will now learn %s. If those are the "
                "same classes, give them the checkpoint's names in the data.",
                abridge(known, 10),
                abridge(outputs, 10),
            )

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


def _require_same_tokenizer(spec: DataSpec, tokenizer: Tokenizer | None) -> None:
    if spec.tokenizer and (tokenizer is None or tokenizer.checksum != spec.tokenizer):
        raise InputError(
            "model.name: its tokeniser is not the one that this run began with. Put the old one "
            "back, or start a new run."
        )


def _fit_to_tokenizer(module: Any, tokenizer: Tokenizer) -> None:
    # Set before the model is built, this id's embedding would never train, even as a text's end.
    module.config.pad_token_id = tokenizer.padding
    if len(tokenizer.own) > module.get_input_embeddings().num_embeddings:  # it has added tokens
        module.resize_token_embeddings(len(tokenizer.own), mean_resizing=False)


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
