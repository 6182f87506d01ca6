"""The agent's loop: take a sample, evaluate it, and publish the result."""

import logging
import threading
import time
from collections.abc import Sequence

from gpuwatch.agent.checkpoint import CheckpointFile
from gpuwatch.agent.feed import Feed
from gpuwatch.agent.hub_overrides import with_hub_rules
from gpuwatch.agent.late_toolkit import LateToolkit
from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.missed_faults import MissedFaults
from gpuwatch.collect.policy_check import policy_problems
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.overrides import Override
from gpuwatch.config.settings import Settings
from gpuwatch.knowledge.blind_spots import blind_spots, driver_fix
from gpuwatch.model.finding import Alert
from gpuwatch.model.snapshot import Snapshot, Visibility
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.server.status import DaemonNotices
from gpuwatch.text import counted

log = logging.getLogger(__name__)


class Agent:
    def __init__(
        self,
        latest: LatestSample,
        settings: Settings,
        sampler: Sampler,
        checkpoint: CheckpointFile,
        firing: Sequence[Alert],
        feed: Feed,
        notices: DaemonNotices,
        late_toolkit: LateToolkit,
    ) -> None:
        """`firing` are this node's alerts from before a restart, which keep their ids."""
        self._latest, self._settings, self._sampler = latest, settings, sampler
        self._checkpoint, self._feed, self._notices = checkpoint, feed, notices
        self.pipeline = Pipeline(latest.node, settings, firing, checkpoint.read(), has_hub=bool(settings.agent.hub))
        self._missed_faults = MissedFaults(settings.collect.kernel_log, self.pipeline.last_sample_time)
        self._hub_rules: tuple[Override, ...] = ()
        self._lock = threading.Lock()  # for the pipeline and the feed
        self._new_settings: Settings | None = None
        self._late_toolkit = late_toolkit
        self._status: str | None = None
        self._hidden_by = Visibility()
        self._policy_checked = self._interrupted = False

    def sample(self) -> None:
        self._take_new_settings()
        snapshot = self._missed_faults.add_to(self._sampler.sample())
        with self._lock:
            if self._interrupted:  # a sample that was cut short would show faults that are not there
                return
            self.pipeline.cluster_gpu_sizes = self._latest.cluster_gpu_sizes
            step = self.pipeline.step(snapshot)
            self._latest.taken_at = time.monotonic()
            self._feed.publish(step)
            self._checkpoint.write_if_due(self.pipeline, step.changes)
        self._log_changes(snapshot)
        self._late_toolkit.observe(snapshot)
        for alert in step.changes:
            log.info("%s %s, %s: %s", alert.kind, alert.state, alert.severity, alert.summary)

    def reconfigure(self, settings: Settings) -> None:
        """Takes effect between samples."""
        self._new_settings = settings

    def follow_overrides(self, rules: tuple[Override, ...]) -> None:
        """Applies the hub's rules. Call it between samples."""
        if rules != self._hub_rules:
            self._hub_rules = rules
            self._reconfigure_pipeline()

    def interrupt(self) -> None:
        self._interrupted = True
        self._sampler.close()

    def finish(self) -> None:
        with self._lock:
            self._feed.flush()
            self._checkpoint.write(self.pipeline)

    def _take_new_settings(self) -> None:
        settings, self._new_settings = self._new_settings, None
        if settings:
            self._settings = settings
            self._sampler.reconfigure(settings)
            self._reconfigure_pipeline()
            self._policy_checked = False

    def _reconfigure_pipeline(self) -> None:
        with self._lock:
            self.pipeline.reconfigure(with_hub_rules(self._settings, self._hub_rules))

    def _log_changes(self, snapshot: Snapshot) -> None:
        problem = snapshot.driver_problem
        status = problem.message if problem else f"watching {counted(len(snapshot.gpus), 'GPU')} as {self._latest.node}"
        if problem and snapshot.is_released:
            self._notices["release"] = problem.message
            status = "the GPUs are released, and are not watched"  # the message counts down, and would be logged anew
        else:
            self._notices.pop("release", None)
            if problem and problem.pci_gpus and problem.reason != "version_mismatch":
                status += f" {driver_fix(problem)}"
        if snapshot.hidden_by != self._hidden_by:
            logged, self._hidden_by = blind_spots(self._hidden_by).values(), snapshot.hidden_by
            for spot in blind_spots(snapshot.hidden_by).values():
                if spot not in logged:
                    log.warning("%s %s", spot.summary, spot.fix)
        if status != self._status:
            self._status = status
            log.log(logging.WARNING if problem else logging.INFO, "%s", status)
        if snapshot.gpus and not self._policy_checked:
            self._policy_checked = True
            # It looks users up, which LDAP may take its time over.
            threading.Thread(target=self._check_policy, args=[snapshot], name="policy", daemon=True).start()

    def _check_policy(self, snapshot: Snapshot) -> None:
        problems = policy_problems(self._settings, snapshot)
        self._notices.pop("policy", None)
        if problems:
            self._notices["policy"] = "; ".join(problems)
        for line in problems:
            log.warning("%s", line)
