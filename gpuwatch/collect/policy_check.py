"""Checks the settings that name GPUs, users and groups against this node."""

import grp
import pwd
from collections.abc import Iterator

from gpuwatch.config.settings import Settings
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.devices import find_gpu
from gpuwatch.ownership.policy import reserved_on


def policy_problems(settings: Settings, snapshot: Snapshot) -> list[str]:
    """One sentence for each name that this node does not know. GPUs are checked only if the snapshot has any."""
    return list(dict.fromkeys(_problems(settings, snapshot)))


def _problems(settings: Settings, snapshot: Snapshot) -> Iterator[str]:
    rules = reserved_on(settings.agent.node_name, settings.policy)
    gpus = [("policy.reserved", name) for rule in rules for name in rule.gpus]
    for setting, name in [*gpus, *(("slurm.unlisted_gpus", name) for name in settings.slurm.unlisted_gpus)]:
        if snapshot.gpus and find_gpu(name, snapshot.gpus) is None:
            yield f"{setting} names GPU {name!r}, which this node does not have"
    users = [("policy.reserved", user) for rule in rules for user in rule.users]
    for setting, user in [*users, *(("policy.ignore_users", user) for user in settings.policy.ignore_users)]:
        try:
            if not user.isdigit():  # a uid needs no account
                pwd.getpwnam(user)
        except (KeyError, ValueError):
            yield f"{setting} names user {user!r}, who is not known on this node"
    for group in (group for rule in rules for group in rule.groups):
        try:
            grp.getgrnam(group)
        except (KeyError, ValueError):
            yield f"policy.reserved names group {group!r}, which is not known on this node"
