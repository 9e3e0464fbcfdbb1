"""Print the exported model's predictions, a line for each row, text or image.

    pip install --requirement requirements.txt
    python predict.py TABLE | texts.txt | IMAGE... | FOLDER | array.npy | arrays.npz

reader.zip is the library that read the training data, so a file means here what it meant there.
model.pt2 takes the `model_inputs` of preprocessing.json, in the data's own units, and scales them
itself. A table's row is its `features`: numbers, NaN for an empty cell, and then an indicator for
each category.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
BATCH_SIZE = 64


def main() -> None:
    sys.path.insert(0, str(HERE / "reader.zip"))
    from fedsim.core.errors import InputError
    from fedsim.data.spec import DataSpec
    from fedsim.data.tables.writer import write_rows
    from fedsim.data.tokenizer import Tokenizer
    from fedsim.experiments.serving.answers import answers
    from fedsim.experiments.serving.new_inputs import InputReader

    options = vars(arguments())
    described = json.loads((HERE / "preprocessing.json").read_text("utf-8"))
    for caution in described["cautions"]:
        print(caution, file=sys.stderr)
    spec, tokenizer = DataSpec(**described), None
    if spec.text_length:
        from transformers import AutoTokenizer

        own = AutoTokenizer.from_pretrained(HERE / "tokenizer", local_files_only=True)
        tokenizer = Tokenizer(own, spec.text_length, task=None)
    paths, model = options.pop("inputs"), torch.export.load(HERE / "model.pt2").module()
    reader = InputReader(spec, tokenizer, **options)
    try:
        for new in [reader.read(path) for path in paths]:
            for batch in new.batches(BATCH_SIZE):
                with torch.no_grad():
                    found = answers(model(*batch)["prediction"], spec)
                write_rows(sys.stdout, (row.values() for row in found), line_end="\n")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="+", type=Path)
    parser.add_argument("--encoding", help="of the files, such as cp1251")
    parser.add_argument("--decimal", choices=[".", ","], help="the decimal mark")
    parser.add_argument("--sheet", help="the worksheet of an xlsx file")
    parser.add_argument("--column", help="the column of the texts")
    return parser.parse_args()


if __name__ == "__main__":
    main()
