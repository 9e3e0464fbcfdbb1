"""The stages that `[privacy]` puts around a strategy."""

from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.privacy.ledger import Ledger
from fedsim.federation.stages.privacy.plan import Privacy
from fedsim.federation.stages.privacy.risk import RiskEstimate
from fedsim.federation.stages.privacy.settings import PrivacySettings


def privacy_stages(settings: PrivacySettings, context: StageContext) -> list[Stage]:
    privacy = Privacy.plan(settings, context)
    stages = [privacy.mechanism, privacy.gate, Ledger(privacy)]
    if (client := settings.risk_client) is None:
        return stages
    test, rows = context.evaluator.held_out.get("test"), settings.risk_samples
    return [RiskEstimate.of(privacy.mechanism, context.data, client, rows, test), *stages]
