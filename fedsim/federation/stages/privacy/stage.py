"""The stage of `[privacy]`."""

from dataclasses import dataclass

from fedsim.core.errors import RefusalError
from fedsim.federation.plan import Plan
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.stages.base import ClientHalf, ServerHalf, Site, Stage, StageTerms
from fedsim.federation.stages.privacy.client_half import PrivacyGate
from fedsim.federation.stages.privacy.disclosures import from_clients, from_recording
from fedsim.federation.stages.privacy.mechanism import Mechanism
from fedsim.federation.stages.privacy.plan import PrivacyPlan
from fedsim.federation.stages.privacy.risk import RiskEstimate
from fedsim.federation.stages.privacy.server_half import PrivacyServer
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.federation.stages.recording.settings import RecordSettings


@dataclass(frozen=True)
class Privacy(Stage):
    settings: PrivacySettings
    record: RecordSettings | None

    def server_half(self, plan: Plan, scheduler: Scheduler, evaluator: Evaluator) -> ServerHalf:
        return PrivacyServer(PrivacyPlan.of(self.settings, plan, evaluator), plan, evaluator)

    def client_half(self, terms: StageTerms, site: Site) -> ClientHalf:
        settings, noise, scales = self.settings, self.settings.noise_multiplier, terms["scales"]
        if noise is None and not site.is_real:  # an app always states the noise itself
            noise = terms["noise_multiplier"]
        # Any scales are safe, since the step is clipped under them; but not such as vanish.
        if site.is_real and not ((scales > 1e-6) & (scales < 1e6)).all():
            raise RefusalError("it refuses noise whose scales lie beyond 1e-6 and 1e6")
        mechanism = Mechanism.of(settings, noise or 0.0, scales, site.noise)
        disclosed = from_clients(settings, site.layout, site.evaluates)
        disclosed |= from_recording(settings, self.record.truth) if self.record else set()
        risk = None if settings.risk_client is None else RiskEstimate(mechanism, settings, terms)
        return PrivacyGate(mechanism, disclosed, terms["isolates_clients"], risk)
