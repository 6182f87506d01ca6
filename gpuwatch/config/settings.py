"""Every setting, by section."""

from dataclasses import dataclass

from msgspec import structs

from gpuwatch.config.alerting import AlertmanagerSettings, NotifySettings, SlackSettings, WebhookSettings
from gpuwatch.config.collection import CollectSettings
from gpuwatch.config.daemon import AgentSettings, HubSettings, ServerSettings
from gpuwatch.config.efficiency import EfficiencySettings
from gpuwatch.config.email import EmailSettings
from gpuwatch.config.forecast import HealthSettings, MemorySettings
from gpuwatch.config.history import HistorySettings
from gpuwatch.config.leases import LeaseSettings
from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.config.overrides import OverrideSettings
from gpuwatch.config.placement import (
    ContainerSettings,
    KubernetesSettings,
    PlacementSettings,
    PolicySettings,
    SlurmSettings,
)
from gpuwatch.config.prices import PriceSettings
from gpuwatch.config.straggler import StragglerSettings
from gpuwatch.config.values import Section
from gpuwatch.model.job import Job


class Settings(Section, frozen=True, kw_only=True):
    agent: AgentSettings = AgentSettings()
    hub: HubSettings = HubSettings()
    server: ServerSettings = ServerSettings()
    collect: CollectSettings = CollectSettings()
    metrics: MetricsSettings = MetricsSettings()
    history: HistorySettings = HistorySettings()
    prices: PriceSettings = PriceSettings()
    policy: PolicySettings = PolicySettings()
    slurm: SlurmSettings = SlurmSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    containers: ContainerSettings = ContainerSettings()
    leases: LeaseSettings = LeaseSettings()
    placement: PlacementSettings = PlacementSettings()
    memory: MemorySettings = MemorySettings()
    health: HealthSettings = HealthSettings()
    efficiency: EfficiencySettings = EfficiencySettings()
    straggler: StragglerSettings = StragglerSettings()
    overrides: OverrideSettings = OverrideSettings()
    notify: NotifySettings = NotifySettings()
    slack: SlackSettings = SlackSettings()
    alertmanager: AlertmanagerSettings = AlertmanagerSettings()
    webhook: WebhookSettings = WebhookSettings()
    email: EmailSettings = EmailSettings()

    def __post_init__(self) -> None:
        if self.email.has_addresses and any(channel.name == "email" for channel in self.notify.channels):
            raise ValueError("notify.channels: one is called email, which is the e-mail receiver's name; rename it")

    def for_job(self, job: Job | None) -> "Settings":
        """These settings, with the thresholds that the overrides give that job."""
        if not (thresholds := self.overrides.thresholds_for(job)):
            return self
        sections = {name: structs.replace(getattr(self, name), **values) for name, values in thresholds.items()}
        return structs.replace(self, **sections)


@dataclass
class CurrentSettings:
    """The settings in force in a daemon. A reload replaces `value`, so callers must not keep it."""

    value: Settings
