"""A private run's source of noise, the file that holds its key, and what would void its epsilon."""

import re

from fedsim.core.errors import InputError, abridge
from fedsim.core.storage.atomic import write_secret
from fedsim.core.storage.text_files import read_text
from fedsim.data.coresets.settings import Selection
from fedsim.data.fitting import public_samples
from fedsim.experiments.run_folder import RunFolder
from fedsim.experiments.scenario.scenario import Scenario
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.stages.privacy.public_buffers import changing_buffers
from fedsim.models.constructions.models import Construction
from fedsim.training.noise import FRESH_NOISE, NoiseSource, SecretNoise, SeededNoise


def noise_source(scenario: Scenario, on_devices: bool, key: str | None) -> NoiseSource:
    if on_devices and "noise_seed" in scenario.document.get("privacy", {}):
        raise InputError("privacy.noise_seed: real devices draw only secret noise. Leave it out.")
    if on_devices or scenario.privacy is None:
        return FRESH_NOISE
    if scenario.privacy.noise_seed is not None:
        return SeededNoise(scenario.privacy.noise_seed)
    return SecretNoise(key) if key else SecretNoise.with_new_key()


def stored_key(folder: RunFolder) -> str | None:
    """None once the run has ended. The ledger charges again what a new key replays."""
    key = read_text(folder.noise_key).strip() if folder.noise_key.exists() else ""
    return key if re.fullmatch("[0-9a-f]{64}", key) else None


def store_key(folder: RunFolder, noise: NoiseSource) -> None:
    if isinstance(noise, SecretNoise) and noise.key not in (None, stored_key(folder)):
        write_secret(folder.noise_key, f"{noise.key}\n".encode())


def forget_key(folder: RunFolder) -> None:
    """Whoever has the key can take the noise off, and a finished folder is likely to be shared."""
    folder.noise_key.unlink(missing_ok=True)


def refuse_what_bypasses_the_noise(scenario: Scenario) -> None:
    if (privacy := scenario.privacy) is None or not privacy.adds_noise:
        return
    if isinstance(scenario.model, Construction):
        raise InputError(
            "model.name: a construction is computed from all the samples, without noise, so no "
            "epsilon holds for it. Remove [privacy], or choose a model that is trained."
        )
    if privacy.unit == "sample" and type(scenario.selection) is not Selection:
        raise InputError(
            "selection.kind: one sample can change which others are kept, so the epsilon for a "
            'sample would not hold. Remove [selection], or set privacy.unit = "client".'
        )


def require_source_of_buffers(scenario: Scenario, evaluator: Evaluator) -> None:
    """Buffers that kept their first values would make every evaluation wrong."""
    if scenario.privacy is None or scenario.privacy.buffers == "send":
        return
    names, has_samples = changing_buffers(evaluator), public_samples(evaluator.held_out) is not None
    if names and (evaluator.plan.requirements.evaluates_own_models or not has_samples):
        lacking = "no one model" if has_samples else "no samples of its own"
        raise InputError(
            f"privacy.buffers: the clients cannot send {abridge(names, 2)} with noise, and the "
            f"server has {lacking} to compute them from. Use GroupNorm in place of BatchNorm"
            + ("." if has_samples else ", or set data.test_fraction above 0.")
        )
