"""What an audit showed, in plain words."""

from fedsim.core.errors import abridge
from fedsim.experiments.run_folder import NOT_PRIVATE

from ..assessment import beats_blind_guess
from ..threat import NO_PROOF, counted
from .level import Level, Result


def findings(levels: list[Level]) -> list[str]:
    """Paragraphs: what was attacked, what leaked at each level, and what was not tested."""
    return [_scope(levels[0]), *map(_leaks, levels), _limits(levels)]


def _scope(level: Level) -> str:
    clients = sorted({result["client"] for result in level.attacks})
    text = (
        f"The attacks saw {counted(len(level.attacks), 'update')} at each level of noise: of "
        f"client{'s' * (len(clients) > 1)} {abridge(clients)}, in {' and '.join(level.phases)}. "
        f"Accuracy and epsilon are those after round {level.summary['rounds']}."
    )
    if level.summary["privacy"]["noise_at"] == "server":
        text += (
            " The noise is added at the server, so the attacks see each update before the noise. "
            "Epsilon is about those who see only the model."
        )
    return text


def _leaks(level: Level) -> str:
    parts = [_reconstruction(level.attacks)] if level.attacks else []
    if (test := level.membership) is not None:
        leaks = test["auc"] > test["chance_auc"]
        verdict = "membership leaks" if leaks else "no leak of membership was shown"
        parts.append(f"{verdict} (AUC {test['auc']:.2f})")
        if (final := test.get("final_model")) and final["auc"] > final["chance_auc"]:
            parts.append(f"the final model leaks membership (AUC {final['auc']:.2f})")
    if (shown := level.empirical_epsilon or 0) > level.epsilon:
        parts.append(
            f"THE GUARANTEE IS BROKEN: canaries show an epsilon of {shown:.3g}, above the proven "
            f"{level.epsilon:.3g}"
        )
    return f"At noise {level.noise:g}, {'; '.join(parts) or 'nothing could be tested'}."


def _reconstruction(results: list[Result]) -> str:
    if "words" in results[0]:
        worst = max(results, key=lambda result: result["word_recall"])
        return f"up to {worst['word_recall']:.0%} of a client's words were read, {_from(worst)}"
    samples = sum(result["settings"]["samples"] for result in results)
    if recovered := sum(result["recovered"] for result in results):
        worst = max(results, key=lambda result: result["recovered"])
        share = "" if worst["recovered"] == recovered else f", {worst['recovered']:,} of them"
        return f"the attack recovered {recovered:,} of {samples:,} samples{share} {_from(worst)}"
    worst = min(results, key=lambda result: result["mse"] / (result["blind_scores"]["mse"] or 1))
    if beats_blind_guess(worst):
        return f"no sample was recovered, but the attack beat a blind guess {_from(worst)}"
    return "reconstruction did no better than a blind guess"


def _from(result: Result) -> str:
    return f"from client {result['client']} in round {result['round']}"


def _limits(levels: list[Level]) -> str:
    is_seeded = any(level.summary["privacy"].get("simulated") for level in levels)
    reasons = dict.fromkeys(reason for level in levels for reason in level.untested)
    return " ".join(
        [
            "Not tested: the other clients and rounds, and a server that tampers with the model.",
            *reasons,
            *([f"These models are {NOT_PRIVATE}."] if is_seeded else []),
            NO_PROOF,
        ]
    )
