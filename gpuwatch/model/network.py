"""What joins a node's GPUs to each other and to other nodes, apart from the cards themselves."""

from msgspec import Struct


class Port(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """An InfiniBand or RoCE port, as sysfs shows it. `None` means unknown."""

    device: str  # such as mlx5_0
    number: int = 1
    roce: bool = False
    up: bool | None = None
    gigabits_per_second: float | None = None
    times_down: int | None = None
    errors: int | None = None  # of the physical link: symbol, receive, recovery, integrity and overrun errors together

    @property
    def name(self) -> str:
        """As NCCL and UCX write it."""
        return f"{self.device}:{self.number}"


class Sxid(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An error that an NVSwitch wrote to the kernel log."""

    switch: str  # its PCI address
    code: int
    fatal: bool = False
    message: str = ""
