"""Reading what an earlier release stored as if today's had."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.data.dataset import Dataset
from fedsim.data.spec import DataSpec
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.server.state import OWN_MODELS, ServerState
from fedsim.training.layout import Buffers, Layout
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings


def is_of_earlier_release(manifest: dict[str, Any]) -> bool:
    """Formats 1 and 2 had other defaults, and fitted a private run's data on all its samples."""
    return bool(manifest["format"] <= 2)


def earlier_defaults(manifest: dict[str, Any], document: dict[str, Any]) -> dict[str, Any]:
    """By key, what the run's scenario meant by leaving out an option whose default has changed."""
    if not is_of_earlier_release(manifest):
        return {}
    strategy = document["strategy"]["name"]
    is_plain_sgd = ClientSettings(**document["client"]).is_plain_sgd
    rows = [
        ("strategy.safeguard", False, strategy == "fedadmm-insa"),
        ("strategy.alpha", 0.01, strategy == "feddyn"),
        ("strategy.control", "gradient", strategy == "scaffold" and not is_plain_sgd),
        ("compression.error_feedback", False, "compression" in document),
        ("privacy.noise_seed", 0, "privacy" in document and "devices" not in manifest),
    ]
    return {key: value for key, value, applies in rows if applies}


def with_notation(spec: DataSpec, data: dict[str, Any]) -> DataSpec:
    """Earlier specifications left to the scenario's `[data]` how the files were written."""
    if ":" in data["name"] and not data["name"].startswith("hf:"):
        return spec  # a function's keys mean what it likes
    update: dict[str, Any] = {"encoding": spec.encoding or data.get("encoding")}
    if "decimal" in data and not spec.decimal_marks:
        update["decimal_marks"] = dict.fromkeys(spec.numeric_columns, data["decimal"])
    if data["name"] == "folder":
        update["deep_images"] = spec.input_scaling.divisor != 255
    has_own_tokeniser = "length" in data and any(form.name == "input_ids" for form in spec.inputs)
    if spec.vocabulary or has_own_tokeniser:
        update["text_column"] = spec.text_column or data.get("text") or data.get("input")
    if has_own_tokeniser:
        update["text_length"] = data["length"]
    elif spec.vocabulary:
        update["tokens"] = data.get("tokens", spec.tokens)
    return spec.model_copy(update=update)


def checksum_in_format_1(data: Dataset, owners: Integers) -> str:
    """That format ignored the validation samples of a data function."""
    held_out = {split: own for split, own in data.held_out.items() if split != "validation"}
    return replace(data, held_out=held_out).checksum(owners)


def in_todays_layout(stored: Buffers, layout: Layout, model: Model) -> Buffers:
    """Stored buffers, with any leading axes. Only those of format 1 can have other sizes.

    It laid out the module's own buffers alone, either all or the persistent ones, and not the
    frozen parameters or the loss's buffers that training changes. Those get their initial values.
    """
    sizes = [flat.shape[-1] for flat in stored]
    if sizes == [layout.floats.size, layout.integers.size]:
        return stored
    every, saved = dict(model.module.named_buffers()), model.module.state_dict()
    for tensors in (every, {name: value for name, value in every.items() if name in saved}):
        earlier = Layout({}, tensors, layout.dtype)
        if sizes == [earlier.floats.size, earlier.integers.size]:
            break
    else:
        raise ValueError("its buffers do not fit the model")
    values = dict(zip(earlier.buffer_names, earlier.split_buffers(stored), strict=True))
    leading = tuple(stored.floats.shape[:-1])

    def value_of(name: str) -> torch.Tensor:
        initial = model.with_loss.tensor(name).detach()
        return values.get(name, initial.expand(*leading, *initial.shape))

    return layout.join_buffers([value_of(name) for name in layout.buffer_names], leading)


def with_todays_buffers(state: ServerState, layout: Layout, model: Model) -> ServerState:
    own_floats = state.own_floats
    if own_floats is not None and own_floats.shape[1] != layout.floats.size:
        rows = Buffers(own_floats, state.buffers.integers.expand(len(own_floats), -1))
        own_floats = in_todays_layout(rows, layout, model).floats
    buffers = in_todays_layout(state.buffers, layout, model)
    return replace(state, buffers=buffers, own_floats=own_floats)


def models_for_the_clients(state: ServerState, on_devices: bool) -> tuple[ServerState, Snapshot]:
    """Earlier releases held the models of "local-only" on the server. Clients keep them now."""
    if on_devices:
        raise InputError(
            'This run of "local-only" holds the devices\' models on the server, and a device takes '
            "no state from there. Its models are in clients.safetensors. To train on, start a new "
            "run."
        )
    models, floats = state.rows[OWN_MODELS], state.own_floats
    assert floats is not None
    buffers = Buffers(floats, state.buffers.integers.expand(len(models), -1)).to_vector()
    rows = {"model": models, "buffers": buffers, "has_trained": torch.ones(len(models), 1).bool()}
    emptied = replace(state, strategy={}, rows={}, own_floats=None)
    return emptied, Snapshot(np.arange(len(models)), rows)
