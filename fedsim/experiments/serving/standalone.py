"""Predictions from an exported model. It needs PyTorch, and for images Pillow and NumPy.

    python predict.py rows.csv | texts.txt | IMAGE... | array.npy

model.pt2 takes a batch in the data's own units, as float64 or as token ids, and does the scaling
that preprocessing.json describes. A table's row is its `features`: numbers, NaN for an empty cell,
and then an indicator for each category.
"""

import csv
import json
import math
import re
import sys
import unicodedata
from pathlib import Path
from typing import Any

import torch


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def encode_row(row: dict[str, str], spec: dict[str, Any]) -> list[float]:
    cells = {_folded(name): _folded(cell) for name, cell in row.items()}
    values = [float(cells[_folded(name)] or math.nan) for name in spec["numeric_columns"]]
    for name, levels in spec["categories"].items():
        indicators = [float(cells[_folded(name)] == _folded(level)) for level in levels]
        if levels and cells[_folded(name)] and not any(indicators):
            print(f"'{name}' has an unknown category, which counts as empty.", file=sys.stderr)
        values += indicators
    return values


def encode_texts(texts: list[str], spec: dict[str, Any]) -> list[list[int]]:
    ids, (length,) = {word: n for n, word in enumerate(spec["vocabulary"])}, spec["input_shape"]
    rows = []
    for text in texts:
        tokens = list(text) if spec["tokens"] == "characters" else _words(text)
        rows.append(([ids[token] for token in tokens if token in ids] + [0] * length)[:length])
    return rows


def _words(text: str) -> list[str]:
    text = re.sub(r"<br ?/?>", " ", _folded(text)).replace("\u2019", "'")
    marks = (c for c in set(text) if unicodedata.category(c) in ("Mn", "Mc"))
    kept = "".join(c for c in marks if "VARIATION" not in unicodedata.name(c, ""))
    letters = rf"\w[\w{kept}]*"
    return re.findall(rf"{letters}(?:['\u200c\u200d]{letters})*", text)


def encode_image(path: Path, spec: dict[str, Any]) -> torch.Tensor:
    import numpy as np
    from PIL import Image, ImageOps

    channels, height, width = spec["input_shape"]
    image = ImageOps.exif_transpose(Image.open(path))
    if not spec["reads_8_bit_images"] or image.mode.startswith(("I", "F")):
        raise SystemExit("Give these images as a .npy file, in the units of the training images.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    image = image if image.size == (width, height) else ImageOps.fit(image, (width, height))
    pixels = torch.tensor(np.atleast_3d(np.asarray(image)), dtype=torch.float64).permute(2, 0, 1)
    return pixels * float(spec["input_scaling"]["divisor"] / 255)


def read(paths: list[Path], spec: dict[str, Any]) -> torch.Tensor:
    if paths[0].suffix == ".npy":
        import numpy as np

        kind = torch.int64 if spec["kind"] == "tokens" else torch.float64
        return torch.cat([torch.tensor(np.load(path), dtype=kind) for path in paths])
    if spec["kind"] == "image":
        return torch.stack([encode_image(path, spec) for path in paths])
    files = [path.read_text("utf-8-sig").split("\n") for path in paths]
    if spec["vocabulary"]:
        texts = [line for lines in files for line in lines if line.strip()]
        return torch.tensor(encode_texts(texts, spec))
    if not spec["features"]:
        raise SystemExit("Give the inputs as a .npy file.")
    rows = [encode_row(row, spec) for lines in files for row in csv.DictReader(lines)]
    return torch.tensor(rows, dtype=torch.float64)


def main() -> None:
    here = Path(__file__).parent
    if not (paths := list(map(Path, sys.argv[1:]))):
        raise SystemExit(__doc__)
    spec = json.loads((here / "preprocessing.json").read_text("utf-8"))
    for caution in spec["cautions"]:
        print(caution, file=sys.stderr)
    model = torch.export.load(here / "model.pt2").module()
    with torch.no_grad():
        for batch in read(paths, spec).split(64):
            for found in model(batch)["prediction"].tolist():
                print(*([spec["classes"][found]] if spec["classes"] else found), sep=",")


if __name__ == "__main__":
    main()
