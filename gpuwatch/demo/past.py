"""Gives one of the demo's cards a past in another node, for the Health page."""

from msgspec import structs

from gpuwatch.cards.registry import CardRegistry
from gpuwatch.cards.updates import xid_events
from gpuwatch.config.settings import Settings
from gpuwatch.demo.node import SimulatedNode
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.node import Pipeline

_FORMER_NODE = "old-07"
_DAY_SECONDS = 86400
_XIDS_BY_DAYS_AGO = {96: (), 61: (94,), 38: (63, 48), 19: (94,), 12: ()}
_SAMPLES_AFTER_REBOOT = 8  # enough for the alert to resolve


def record_past(cards: CardRegistry, nodes: list[SimulatedNode], settings: Settings, origin: float) -> None:
    """The card is the one with the most worn memory."""
    snapshots = (node.snapshot(origin, origin) for node in nodes[:4])
    worn = max((gpu for each in snapshots for gpu in each.gpus), key=lambda gpu: gpu.remapped_rows_uncorrected or 0)
    identity = {name: getattr(worn, name) for name in ("uuid", "name", "serial", "part_number", "vbios_version")}
    gpu = Gpu(index=1, pci_bus_id="00000000:2A:00.0", slot="module 2", allocations=(), **identity)
    pipeline = Pipeline(_FORMER_NODE, settings)

    def sample(time: float, boot: str, xids: tuple[int, ...] = ()) -> None:
        gpus = (structs.replace(gpu, xids=xids),)
        step = pipeline.step(Snapshot(time=time, gpus=gpus, processes=(), boot_id=boot, driver_version="550.127.08"))
        cards.observe(step.report)
        cards.update(_FORMER_NODE, time, step.changes, step.firing, list(xid_events(step.report)))

    for days, xids in _XIDS_BY_DAYS_AGO.items():
        time = origin - days * _DAY_SECONDS + days * 1013
        sample(time, f"before {days}", xids)
        for count in range(_SAMPLES_AFTER_REBOOT):
            sample(time + days * 90 + count * 20, f"after {days}")
