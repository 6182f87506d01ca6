"""Runs every check."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from gpuwatch.collect.policy_check import policy_problems
from gpuwatch.config.load import config_path, load_settings
from gpuwatch.config.settings import Settings
from gpuwatch.doctor import machine, toolkit
from gpuwatch.doctor.check import Check
from gpuwatch.doctor.fit import Machine
from gpuwatch.doctor.health import check_health
from gpuwatch.doctor.python import check_python
from gpuwatch.errors import UserError
from gpuwatch.knowledge.cards import find_card
from gpuwatch.knowledge.versions import Version, parse_version
from gpuwatch.model.check import AgentKnowledge
from gpuwatch.model.gpu import Gpu


class Examination(Struct, frozen=True):
    ok: bool
    checks: list[Check]
    devices: list[machine.CudaDevice]


def examine(
    config: Path | None, python: str | None, environ: Mapping[str, str], agent: AgentKnowledge | None
) -> Examination:
    settings, config_check = _load(config, environ)
    # The kernel log does not show a GPU's reset, so an agent's word on past Xids is the better one.
    health = check_health(settings, read_past=agent is None)
    snapshot = health.snapshot
    findings = list({finding.key: finding for finding in (*health.findings, *(agent.faults if agent else ()))}.values())
    visible = machine.read_numbering(snapshot.gpus, environ)
    libraries = toolkit.find_libraries(environ)
    target = Machine(_by_capability(visible.gpus or snapshot.gpus), toolkit.usable_cuda(snapshot, libraries))
    nvcc, nvcc_checks = toolkit.check_nvcc(environ, target)
    path = environ.get("PATH")
    python = python or shutil.which("python", path=path) or shutil.which("python3", path=path)

    checks = list(machine.check_driver(snapshot, findings))
    if snapshot.gpus:
        checks += [
            *machine.check_numbering(visible, snapshot.gpus, environ),
            toolkit.check_libcuda(snapshot, libraries),
        ]
    checks += [*nvcc_checks, *toolkit.check_system_libraries(libraries, target, nvcc)]
    checks += check_python(python, target, nvcc)
    checks += [*machine.check_access(snapshot, settings), machine.check_leases(snapshot, settings), config_check]
    fix = "Correct the name in the config file, or limit the rule to other machines with `nodes`."
    checks += [Check("policy", "failed", problem, fix) for problem in policy_problems(settings, snapshot)]
    return Examination(all(check.status != "failed" for check in checks), checks, machine.numbering_table(visible))


def _load(config: Path | None, environ: Mapping[str, str]) -> tuple[Settings, Check]:
    path = config_path(config, environ)
    try:
        settings = load_settings(config, environ=environ, need_secrets=False)
    except UserError as error:
        fix = "Correct it; `gpuwatch config` shows the settings in effect. The other checks used the defaults."
        return Settings(), Check("config", "failed", str(error), fix)
    return settings, Check("config", "ok", f"{path} is valid" if path else "no config file; the defaults apply")


def _by_capability(gpus: tuple[Gpu, ...]) -> dict[Version, list[Gpu]]:
    cards: dict[Version, list[Gpu]] = {}
    for gpu in gpus:
        card = find_card(gpu.name or "")
        if capability := parse_version(gpu.compute_capability) or (card and card.capability):
            cards.setdefault(capability, []).append(gpu)
    return cards
