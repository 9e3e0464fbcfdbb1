"""The data specification of a server that has no data, and the summaries that it may come from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.text_files import read_text
from fedsim.data.class_order import with_order_of
from fedsim.data.client_splits import hold_out_by_client
from fedsim.data.dataset import Dataset, read_dataset
from fedsim.data.pooled_spec import pooled_spec
from fedsim.data.site_summary import SiteSummary
from fedsim.data.sources.table_files import TableSource
from fedsim.data.spec import DataSpec
from fedsim.data.written_spec import WrittenSpec
from fedsim.experiments.runs.request import Request, drafted
from fedsim.experiments.runs.stored_run import open_run
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import Scenario, check_scenario, validate_section


def read_spec(paths: list[Path], scenario: Scenario) -> DataSpec:
    """From a run folder, a TOML file, or summaries."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--spec: a file is given twice. Give each site's summary once.")
    if all(path.suffix == ".json" for path in paths):
        spec = pooled_spec({str(path): _summary(path) for path in paths}, scenario.data)
        if spec.task == "classification" and len(spec.classes) < 2:
            raise InputError(
                f"--spec: the summaries name {'only one class' if spec.classes else 'no class'}. "
                "Add a site with another, or summarise again with a lower --min-rows."
            )
        return with_order_of(scenario.model.classes(), spec)
    if paths[1:]:
        raise InputError("--spec: give one run folder, one TOML file, or each site's summary.")
    if paths[0].suffix != ".toml":
        return open_run(paths[0]).spec
    draft = Draft.read(paths[0])
    try:
        written: WrittenSpec = validate_section(WrittenSpec, "", draft.values, draft)
        spec = written.for_source(scenario.data, scenario.model.tokenizer())
        return with_order_of(scenario.model.classes(), spec)
    except InputError as error:
        raise draft.locate(error) from error


def summarised_sizes(paths: list[Path]) -> list[int]:
    return [_summary(path).samples for path in paths if path.suffix == ".json"]


def write_summary(source: str, overrides: dict[str, Any], out: Path, min_rows: int) -> SiteSummary:
    if out.exists() or out.suffix != ".json" or not out.parent.is_dir():
        raise InputError(f"--out {out}: name a new .json file, in a folder that exists.")
    with drafted(source, Request(overrides, {}, None, True)) as draft:
        scenario = check_scenario(draft, {})
        summary = SiteSummary.of(_training_data(scenario), min_rows)
    write_atomically(out, summary.model_dump_json(indent=1))
    return summary


def _training_data(scenario: Scenario) -> Dataset:
    """Less the samples that the site's device will hold out."""
    wanted = replace(scenario.wanted_of_data(), is_one_site=True)
    if not isinstance(scenario.data, TableSource):  # a table's column of sites is no feature
        wanted = replace(wanted, column=None)
    data = read_dataset(scenario.data.model_copy(update={"train_size": None}), wanted)
    owners = np.zeros(len(data.train), np.int64)
    return hold_out_by_client(data, owners, 1, scenario.partition.fractions, scenario.seed)[0]


def _summary(path: Path) -> SiteSummary:
    try:
        return SiteSummary.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(
            f"--spec: {path} is no site's summary. Write one with `fedsim deploy summarise`."
        ) from error
