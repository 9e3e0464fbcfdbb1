"""What an audit showed, in plain words."""

import math
from pathlib import PurePath

from fedsim.core.errors import abridge
from fedsim.experiments.run_folder import NOT_PRIVATE

from ..api import choose_method
from ..cases.case import client_in_words, rounds_in_words
from ..membership.findings import of_classes
from ..reporting.findings import added_by_class, beats_blind_guess, class_findings, exceeds_chance
from ..reporting.threat import NO_PROOF
from .level import Level, Result, owners_of, rounds_of
from .tables import label

_MOST_CLIENTS = 20


def findings(levels: list[Level]) -> list[str]:
    """Paragraphs: what was attacked and how, what leaked at each level, and what was not tested."""
    return [f"{_subject(levels)} {_scope(levels)}", *map(_leaks, levels), _limits(levels)]


def _subject(levels: list[Level]) -> str:
    scenario = levels[0].run.read_scenario()
    data = scenario["data"].get("path") or scenario["data"]["name"]
    names = data, scenario["model"]["name"], scenario["strategy"]["name"]
    data, model, strategy = (PurePath(name).name for name in names)
    is_for_samples = levels[0].summary["privacy"].get("unit") == "sample"
    subject = (
        f"The runs train {model} on {data} by {strategy}. Epsilon is about "
        f"{'one sample' if is_for_samples else 'one client with all its samples'}."
    )
    if any(level.run.read_spec() != levels[0].run.read_spec() for level in levels):
        subject += (
            " The runs with noise take their scaling, categories and words from the server's "
            "samples alone. So their inputs differ from those at noise 0, which is part of what "
            "privacy costs."
        )
    return subject


def _scope(levels: list[Level]) -> str:
    level, attacks = levels[0], [result for level in levels for result in level.attacks]
    seen = attacks or (level.membership or {}).get("combined", [])
    clients = sorted({client for result in seen for client in owners_of(result)})
    rounds = sorted({n for result in seen for n in rounds_of(result)})
    sentences = []
    if level.is_secure:
        sentences.append(
            "Under secure aggregation the server sees only the sum of a round's updates, so only "
            "sums were attacked."
        )
    if seen:
        sites = level.run.sites()
        named = abridge((f"{c} ({sites[c]})" if sites else c for c in clients), _MOST_CLIENTS)
        sentences.append(
            f"The attacks saw client{'s' * (len(clients) > 1)} {named}, in "
            f"{rounds_in_words(rounds)}. Each sample is counted once, under the strongest attack "
            "on its client."
        )
    if level.summary["privacy"]["noise_at"] == "server":
        sentences.append(
            "The noise is added at the server, so the attacks see each update before the noise. "
            "Epsilon is about those who see only the model."
        )
    sentences += dict.fromkeys(text for result in attacks for text in result["unmodelled"])
    sentences += dict.fromkeys(reason for level in levels for reason in level.untested)
    sentences.append(f"Accuracy and epsilon are those after round {level.summary['rounds']}.")
    return " ".join(sentences)


def _leaks(level: Level) -> str:
    parts, classes = [], []
    if strongest := level.strongest:
        parts.append(_reconstruction(strongest))
        if any(result.get("recovered") for result in strongest):
            classes = class_findings(added_by_class(r.get("by_class", {}) for r in strongest))
    if (test := level.membership) is not None:
        leaks = test["auc"] > test["chance_auc"]
        verdict = "membership leaks" if leaks else "no leak of membership was shown"
        parts.append(f"{verdict} (AUC {test['auc']:.2f})")
        classes += of_classes(test["each_class"]) if "each_class" in test and not leaks else []
        if (final := test.get("final_model")) and final["auc"] > final["chance_auc"]:
            parts.append(f"the final model leaks membership (AUC {final['auc']:.2f})")
    if (shown := level.empirical_epsilon or 0) > level.epsilon:
        parts.append(
            f"THE GUARANTEE IS BROKEN: canaries show an epsilon of {shown:.3g}, above the proven "
            f"{level.epsilon:.3g}"
        )
    sentence = f"At noise {level.noise:g}, {'; '.join(parts) or 'nothing could be tested'}."
    lie = level.planting["findings"][:1] if level.planting else []
    proven = "No epsilon is proven"
    if level.epsilon < math.inf:
        proven = f"The proven epsilon is {level.epsilon:,.{0 if level.epsilon >= 100 else 2}f}"
    worth = (f", and the {label(name).lower()} is {v:.3g}" for name, v in level.utility.items())
    return " ".join([sentence, *lie, *classes, f"{proven}{''.join(worth)}."])


def _reconstruction(results: list[Result]) -> str:
    """The strongest result comes first."""
    if "words" in (worst := results[0]):
        if not worst["word_recall"]:
            return "none of the clients' words was read"
        blind = worst["blind_scores"].get("word_recall")
        return (
            f"up to {worst['word_recall']:.0%} of a client's words were read, {_from(worst)}, with "
            f"a precision of {worst['word_precision']:.0%}"
        ) + ("" if blind is None else f", where a blind guess has {blind:.0%}")
    samples = sum(result["settings"]["samples"] for result in results)
    recovered = sum(result["recovered"] for result in results)
    by_chance = sum(result["blind_scores"]["recovered"] for result in results)
    count = f"recovered {recovered:,} of {samples:,} samples, and a blind guess {by_chance:,}"
    if exceeds_chance(recovered, by_chance):
        return f"the attack {count}, with {worst['recovered']:,} {_from(worst)}"
    worst = min(results, key=lambda result: result["mse"] / (result["blind_scores"]["mse"] or 1))
    if beats_blind_guess(worst):
        return f"the attack {count}, but it came closer than a blind guess {_from(worst)}"
    return f"reconstruction did no better than chance allows: it {count}"


def _from(result: Result) -> str:
    whose = client_in_words(result) if "client" in result else "the sum"
    return f"from {whose} in {rounds_in_words(rounds_of(result))}"


def _limits(levels: list[Level]) -> str:
    is_seeded = any(level.summary["privacy"].get("simulated") for level in levels)
    lying = "" if levels[0].planting else ", and a server that lies"
    searches = (result for level in levels for result in level.attacks if result["options"])
    methods = (choose_method(result["method"], result["options"]) for result in searches)
    return " ".join(
        [
            f"Not tested: any client or round that is not named above{lying}.",
            *dict.fromkeys(caveat for method in methods for caveat in method.shortened()),
            *([f"These models are {NOT_PRIVATE}."] if is_seeded else []),
            NO_PROOF,
        ]
    )
