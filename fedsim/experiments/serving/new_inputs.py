"""Reading rows, images or texts that have no labels, as a run's own data was read."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.text_files import read_text
from fedsim.data.images import ImageFile
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import survey
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.sources.folder import ImageFolder, files_under, is_image_file
from fedsim.data.sources.table import features_as
from fedsim.data.spec import Scaling
from fedsim.data.tables.numbers import Numbers
from fedsim.data.tables.reading import Table, read_table
from fedsim.data.tokenized import tokenized
from fedsim.data.vocabulary import encode, words_of
from fedsim.experiments.serving.predictor import Predictor

logger = logging.getLogger(__name__)


class NewInputs(NamedTuple):
    called: str
    names: list[Any]
    """Each input's file, line or place."""
    samples: SampleStore
    """Unscaled, with zeros for targets."""


def read_inputs(path: Path, predictor: Predictor, encoding: str | None) -> NewInputs:
    spec = predictor.spec
    if not path.exists():
        raise InputError(f"There is no {path}. Name a file, or a folder of images.")
    if spec.vocabulary or predictor.tokenizer is not None:
        return _texts(path, predictor, encoding)
    if spec.kind == "structured":
        raise InputError("This run's samples have several inputs. Use `fedsim.load_model`.")
    if spec.kind == "table":
        table = read_table(path, encoding, "--encoding")
        rows = features_as(table, _numbers(table), spec)
        if lines := table.lines[np.isnan(rows).any(axis=1)].tolist():
            logger.warning("%s, line %s: empty cells take the training mean.", path, abridge(lines))
        return NewInputs(
            "line", table.lines.tolist(), _unlabelled(torch.from_numpy(rows), predictor)
        )
    if path.suffix == ".npy":
        return _array(path, predictor)
    if spec.kind == "image":
        return _images(path, predictor)
    if spec.kind == "tensor" and len(spec.input_shape) == 1 and path.is_file():
        table = read_table(path, encoding, "--encoding")
        table.require_header()
        names = [table.find(name) for name in spec.features] or list(table.columns)
        rows = _numbers(table).matrix(names)
        return NewInputs("line", table.lines.tolist(), _checked(rows, path, predictor))
    raise InputError(f"Give this run's inputs as a .npy file of shape {['n', *spec.input_shape]}.")


def _numbers(table: Table) -> Numbers:
    return Numbers(table, None, "Save the file with decimal points and no marks for thousands.")


def _unlabelled(inputs: Tensor, predictor: Predictor) -> Samples:
    spec, count = predictor.spec, len(inputs)
    return Samples(
        inputs, torch.zeros(count).long() if spec.classes else torch.zeros(count, spec.outputs)
    )


def _array(path: Path, predictor: Predictor) -> NewInputs:
    try:
        values = np.load(path, allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{path} is not an array of numbers. Write it with numpy.save.") from error
    return NewInputs(
        "row", list(range(len(np.atleast_1d(values)))), _checked(values, path, predictor)
    )


def _checked(values: Any, path: Path, predictor: Predictor) -> Samples:
    spec = predictor.spec
    is_numbers = values.dtype.kind in "iuf" and np.isfinite(values).all()
    if not is_numbers or values.shape[1:] != spec.input_shape or not len(values):
        raise InputError(
            f"{path} has the shape {list(values.shape)}. Give finite numbers, in the shape "
            f"{['n', *spec.input_shape]}."
        )
    inputs = torch.from_numpy(values.astype(np.int64 if spec.kind == "tokens" else np.float64))
    return _unlabelled(inputs, predictor)


def _images(path: Path, predictor: Predictor) -> NewInputs:
    spec, found = predictor.spec, files_under(path) if path.is_dir() else [path]
    if not (files := [file for file in found if is_image_file(file)]):
        raise InputError(f"{path} holds no images. Name an image, or a folder of them.")
    if strays := [file.name for file in found if not is_image_file(file)]:
        logger.warning("%s: skipping %s, which are not images.", path, abridge(strays))
    white = spec.input_scaling.divisor
    if predictor.data["name"] == "folder":
        white = 255  # it reads deep images in their own units by itself
    elif spec.pixel_range != (0, 1):
        raise InputError(
            "This run's images came in units of their own. Give the new ones in those, as a .npy "
            f"file of shape {['n', *spec.input_shape]}."
        )
    as_read = (
        spec if white == 255 else spec.model_copy(update={"input_scaling": Scaling(divisor=255)})
    )
    zeros = np.zeros(len(files), np.int64)
    images = ImageFolder(path=path).decoded(list(map(ImageFile.of, files)), zeros, as_read)
    samples = survey(Reader(images, Collation()), None).store
    if white != 255:
        samples = _unlabelled(samples.in_memory().inputs.double() * (white / 255), predictor)
    root = path if path.is_dir() else path.parent
    return NewInputs("file", [file.relative_to(root).as_posix() for file in files], samples)


def _texts(path: Path, predictor: Predictor, encoding: str | None) -> NewInputs:
    spec, data = predictor.spec, predictor.data
    are_characters = data.get("tokens") == "characters"
    names: list[Any]
    if path.is_dir():
        files = [file for file in files_under(path) if file.suffix.lower() == ".txt"]
        called, names = "file", [file.relative_to(path).as_posix() for file in files]
        texts = [read_text(file, None, encoding, "--encoding") for file in files]
    elif path.suffix.lower() == ".txt":
        lines = enumerate(read_text(path, None, encoding, "--encoding").split("\n"), start=1)
        numbered = {number: line for number, line in lines if line.strip()}
        called, names, texts = "line", list(numbered), list(numbered.values())
    else:
        table = read_table(path, encoding, "--encoding", are_characters)
        longest = max(table.columns, key=lambda name: table.columns[name].characters())
        column = table.find(data["text"]) if "text" in data else table.match("text") or longest
        called, names, texts = "line", table.lines.tolist(), list(table.columns[column])
    if not texts:
        raise InputError(f"{path} holds no texts. Give a CSV file, or a .txt with a text a line.")
    if predictor.tokenizer is not None:
        zeros = np.zeros(len(texts), np.int64)
        _, samples = tokenized(texts, zeros, spec.classes, predictor.tokenizer, data["length"])
        return NewInputs(called, names, samples)
    words = texts if are_characters else [words_of(text) for text in texts]
    tokens = encode(words, spec, are_characters)
    if empty := [names[row] for row in (~tokens.any(dim=1)).nonzero()[:, 0].tolist()]:
        logger.warning("%s: the model knows no word of %s %s.", path, called, abridge(empty))
    return NewInputs(called, names, _unlabelled(tokens, predictor))
