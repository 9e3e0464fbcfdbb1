"""What the attacks return, and write as result.json. Scores are there only where the truth is."""

from typing import Any, Literal, Required, TypedDict, cast


class Origin(TypedDict, total=False):
    """Which update was attacked."""

    run: str
    strategy: str
    round: int
    """The last of `rounds`, where several were combined."""
    rounds: list[int]
    client: int
    site: str
    """The client's name, where the data gave one."""
    clients: list[int]
    """Those whose updates were summed."""
    update_sha256: str
    before: str
    after: str


class Statement(Origin, total=False):
    """What every result says in words."""

    method: Required[str]
    seed: Required[int]
    status: Required[Literal["completed", "stopped"]]
    folder: Required[str]
    findings: Required[list[str]]
    threat_model: Required[str]
    caveats: Required[list[str]]


class Count(TypedDict):
    samples: int
    recovered: int
    blind_recovered: int


class Assessment(TypedDict, total=False):
    """A reconstruction's scores. Each has the blind guess's under its name in `blind_scores`."""

    mse: float
    best_mse: float
    median_mse: float
    psnr: float
    psnr_capped: float
    best_psnr: float
    median_psnr: float
    ssim: float
    recovered: int
    exact: int
    sure_and_recovered: int
    label_accuracy: float
    word_precision: float
    word_recall: float
    word_order: float
    rouge_1: float
    rouge_2: float
    by_class: dict[str, Count]
    columns: dict[str, dict[str, float]]
    each_sample: list[dict[str, Any]]
    blind_scores: dict[str, float]
    blind_guess: dict[str, float]
    blind_guess_name: str
    blind_guesses: dict[str, dict[str, float]]


class Diagnostics(TypedDict, total=False):
    """What a method chose and learnt on its way."""

    approach: str
    chosen: dict[str, float | None]
    layer_weights: dict[str, float]
    surrogate_share: float
    certainly_exact: int
    sure: list[int]
    """The reconstruction's rows that the attacker trusts, without having seen the truth."""


class Reading(TypedDict, total=False):
    """Token ids, and the text that they stand for where there is a vocabulary."""

    words: list[int]
    text: list[str]
    ordered_words: list[int]
    ordered_text: str
    sequences: list[list[int]]
    texts: list[str]


class AttackResult(Statement, Assessment, Diagnostics, Reading, total=False):
    options: Required[dict[str, Any]]
    labels: Required[Literal["infer", "known"]]
    settings: Required[dict[str, Any]]
    """The client's, as far as they are known."""
    assumed_settings: dict[str, Any]
    unmodelled: Required[list[str]]
    """The caveats about what the client did and the attack leaves out."""
    label_counts: dict[str, int]
    matching_loss: float
    evaluations: int
    seconds: float
    device: str


class TestFigures(TypedDict):
    auc: float
    chance_auc: float
    tpr_at_1_percent: float
    members: int
    non_members: int


class UpdateTest(Origin, TestFigures):
    test: str
    false_alarms_of_each_member: list[float]


class ModelTest(TestFigures):
    roc: dict[str, list[float]]


class MembershipResult(Statement, ModelTest, total=False):
    source: Required[str]
    updates: Required[list[UpdateTest]]
    """Each update alone."""
    combined: Required[list[UpdateTest]]
    """Each client's updates together. The figures at the top pool these."""
    blind_scores: Required[dict[str, float]]
    each_class: dict[str, TestFigures]
    final_model: ModelTest
    epsilon: float
    empirical_epsilon: float
    empirical_epsilon_is_ceiling: bool
    """Whether the canaries were all told apart, so that more of them would show more."""
    confidence: float


class PlantingResult(Statement):
    samples: int
    recovered: int
    recovered_by_round: list[int]
    claims: int
    right_claims: int
    by_class: dict[str, Count]
    blind_scores: dict[str, float]
    refused_by_devices: float
    """The share of the planted models that a device's check would have refused."""


def add(result: Statement, part: Origin | Assessment | Diagnostics) -> None:
    """A type checker lets a TypedDict be updated only with one of its own type."""
    cast(dict[str, Any], result).update(part)
