"""What an audit showed, in plain words."""

from fedsim.core.errors import abridge
from fedsim.experiments.run_folder import NOT_PRIVATE

from ..cases.case import rounds_in_words
from ..membership.findings import of_classes
from ..reporting.findings import added_by_class, beats_blind_guess, class_findings, exceeds_chance
from ..reporting.threat import NO_PROOF
from .level import Level, Result, owners_of, rounds_of


def findings(levels: list[Level]) -> list[str]:
    """Paragraphs: what was attacked and how, what leaked at each level, and what was not tested."""
    return [_scope(levels), *map(_leaks, levels), _limits(levels)]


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
        sentences.append(
            f"The attacks saw client{'s' * (len(clients) > 1)} {abridge(clients)}, in "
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
        classes += [of_classes(test["each_class"])] if "each_class" in test and not leaks else []
        if (final := test.get("final_model")) and final["auc"] > final["chance_auc"]:
            parts.append(f"the final model leaks membership (AUC {final['auc']:.2f})")
    if (shown := level.empirical_epsilon or 0) > level.epsilon:
        parts.append(
            f"THE GUARANTEE IS BROKEN: canaries show an epsilon of {shown:.3g}, above the proven "
            f"{level.epsilon:.3g}"
        )
    sentence = f"At noise {level.noise:g}, {'; '.join(parts) or 'nothing could be tested'}."
    return " ".join(
        [sentence, *classes, *(level.planting["findings"][:1] if level.planting else [])]
    )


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
    return f"reconstruction did no better than a blind guess: it {count}"


def _from(result: Result) -> str:
    whose = f"client {result['client']}" if "client" in result else "the sum"
    return f"from {whose} in {rounds_in_words(rounds_of(result))}"


def _limits(levels: list[Level]) -> str:
    is_seeded = any(level.summary["privacy"].get("simulated") for level in levels)
    lying = "" if levels[0].planting else ", and a server that lies"
    return " ".join(
        [
            f"Not tested: the other clients and rounds{lying}.",
            *([f"These models are {NOT_PRIVATE}."] if is_seeded else []),
            NO_PROOF,
        ]
    )
