"""What epsilon does not cover. The list that a run prints is the list that its gate lets pass."""

from enum import StrEnum

from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.training.layout import Layout


class Disclosure(StrEnum):
    FORM = "the data's columns and classes, and each client's number of samples"
    WORK = "who took part, counts of work, and the time that it took"
    SERVER_SAMPLES = "the samples that the server holds out, which count as public"
    SCALING = "the statistics behind the data's scaling"
    VOCABULARY = "the data's words or categories, unless they are public"
    WARM_START = "the weights and the data specification from model.start_from"
    FLOAT_BUFFERS = "float buffers"
    INTEGER_BUFFERS = "integer buffers"
    KEPT_PARTS = "the parts of the model that clients keep, in clients.safetensors and states/"
    METRICS = "the metrics on clients' data"
    RISK = "the risk estimate"
    RECORDED_UPDATES = "the recorded updates, which have no noise yet"
    RECORDED_SAMPLES = "the recorded samples"


def from_clients(settings: PrivacySettings, layout: Layout, evaluates: bool) -> set[Disclosure]:
    """What clients send without noise under these settings."""
    sends_buffers = settings.buffers == "send"
    applies = {
        Disclosure.FORM: True,
        Disclosure.WORK: True,
        Disclosure.FLOAT_BUFFERS: sends_buffers and layout.floats.size,
        Disclosure.INTEGER_BUFFERS: sends_buffers and layout.integers.size,
        Disclosure.METRICS: evaluates,
        Disclosure.RISK: settings.risk_client is not None,
    }
    return {disclosure for disclosure, holds in applies.items() if holds}


def from_recording(settings: PrivacySettings, truth: bool) -> set[Disclosure]:
    updates = {Disclosure.RECORDED_UPDATES} if settings.noise_at == "server" else set()
    return updates | ({Disclosure.RECORDED_SAMPLES} if truth else set())
