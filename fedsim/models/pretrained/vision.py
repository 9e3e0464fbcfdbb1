"""`model.name = "timm:NAME"` and `"torchvision:NAME"`."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.extras import import_extra
from fedsim.core.storage.tensor_files import load_tensors
from fedsim.data.spec import DataSpec
from fedsim.models.pretrained.hub import model_folder
from fedsim.models.pretrained.images import ImagePreprocessing
from fedsim.models.pretrained.source import PretrainedSource
from fedsim.models.source import Built

logger = logging.getLogger(__name__)

_AS_SAFETENSORS = "Give a safetensors file: fedsim opens no pickle of yours."


class _Vision(PretrainedSource):
    path: Path | None = None
    """A safetensors file with the model's `state_dict`, in place of its published weights."""

    def _load(self, module: nn.Module, stored: dict[str, Tensor], head: tuple[str, ...]) -> None:
        """A head of another size is left as it was built."""
        own = module.state_dict()
        fits = {n: v for n, v in stored.items() if n in own and own[n].shape == v.shape}
        lacking = (n for n in own if n not in fits and not n.endswith("num_batches_tracked"))
        if wrong := [name for name in lacking if name.rpartition(".")[0] not in head]:
            raise InputError(
                f"model.path: the weights have no tensor '{wrong[0]}' of the shape "
                f"{list(own[wrong[0]].shape)}. Give the state_dict of {self.identifier}."
            )
        module.load_state_dict(fits, strict=False)


class Timm(_Vision):
    """An image classifier of timm, such as "timm:resnet18.a1_in1k", with a head for the data."""

    pretrained: bool = True
    """Start from its published weights, which are downloaded once."""

    def unused_options(self) -> dict[str, str]:
        unused = {"pretrained": "model.path gives the weights"} if self.path else {}
        return super().unused_options() | unused

    def load(self, spec: DataSpec) -> Built:
        timm, name = import_extra("timm", "model.name"), self.identifier.removeprefix("timm/")
        known = {*timm.list_models(), *timm.list_pretrained()}
        if name not in known:
            raise InputError(f"model.name: timm has no model '{name}'. {suggest(name, known)}")
        options: dict[str, Any] = {"num_classes": spec.outputs}
        origin = f"{self.path}" if self.path else None
        if self.pretrained and self.path is None:
            if not (repository := timm.get_pretrained_cfg(name).hf_hub_id):
                raise InputError(
                    f"model.name: {name} has no weights on the Hugging Face hub. Set model.path, "
                    "or model.pretrained = false."
                )
            folder, origin = model_folder(repository)
            # Given the file, timm cannot fall back on a pickle.
            overlay = {"file": str(folder / "model.safetensors"), "custom_load": False}
            options |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
        if self.image_size and timm.get_pretrained_cfg(name).fixed_input_size:
            options["img_size"] = self.image_size
        with blame_input("model.name: timm cannot build it", "Choose another, or another size."):
            module = timm.create_model(name, **options)
        own = module.pretrained_cfg
        head = tuple(
            [own["classifier"]] if isinstance(own["classifier"], str) else own["classifier"]
        )
        if self.path is not None:
            self._load(module, load_tensors(self.path, _AS_SAFETENSORS), head)
        _, height, width = own["input_size"]
        shorter = int(max(height, width) / own["crop_pct"])
        mode = "bicubic" if own["interpolation"] == "bicubic" else "bilinear"
        found = ImagePreprocessing(spec, (height, width), shorter, mode, own["mean"], own["std"])
        return Built(module, origin, head, found.at(self.image_size))

    @property
    def saves_frozen(self) -> bool:
        return not (self.pretrained or self.path)


class Torchvision(_Vision):
    """An image classifier of torchvision, such as "torchvision:resnet18", with a head for the data.

    It starts untrained unless you ask, because torchvision publishes its weights as pickles.
    """

    weights: str | None = None
    """Published weights, such as "DEFAULT" or "IMAGENET1K_V1". They are downloaded once, checked
    against their hash, and read with PyTorch's `weights_only` unpickler."""

    def unused_options(self) -> dict[str, str]:
        unused = {"weights": "model.path gives the weights"} if self.path else {}
        return super().unused_options() | unused

    def load(self, spec: DataSpec) -> Built:
        models, name = import_extra("torchvision.models", "model.name"), self.identifier
        if name not in (known := models.list_models(models)):
            raise InputError(f"model.name: torchvision has no '{name}'. {suggest(name, known)}")
        choices = models.get_model_weights(name).__members__
        if (chosen := choices.get(self.weights or "DEFAULT")) is None:
            raise InputError(
                f"model.weights: {name} has no such. {suggest(str(self.weights), choices)}"
            )
        # These two would return further outputs in training, for losses of their own.
        options = {"aux_logits": False, "init_weights": True, "transform_input": bool(self.weights)}
        module = models.get_model(
            name,
            num_classes=spec.outputs,
            **options if name in ("googlenet", "inception_v3") else {},
        )
        head, origin = (_last_layer(module),), None
        if self.path is not None:
            self._load(module, load_tensors(self.path, _AS_SAFETENSORS), head)
            origin = str(self.path)
        elif self.weights is not None:
            remedy = f"Check your connection, or save {chosen.url} as safetensors for model.path."
            with blame_input("model.weights: they could not be had", remedy):
                stored = chosen.get_state_dict(check_hash=True, weights_only=True)
            self._load(module, stored, head)
            origin = chosen.url
        else:
            logger.warning(
                '%s starts untrained. For its weights, set model.weights = "DEFAULT".', name
            )
        own = chosen.transforms()
        size, (shorter,) = (own.crop_size[0],) * 2, own.resize_size
        mean, std = tuple(own.mean), tuple(own.std)
        found = ImagePreprocessing(spec, size, shorter, own.interpolation.value, mean, std)
        return Built(module, origin, head, found.at(self.image_size))

    @property
    def saves_frozen(self) -> bool:
        return not (self.weights or self.path)


def _last_layer(module: Any) -> Any:
    return [n for n, layer in module.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][
        -1
    ]
