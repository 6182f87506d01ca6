"""What each Xid means, whose fault it usually is, and what to do next.

The codes and their first actions follow NVIDIA's Xid catalog as of October 2025. The wording, the split between
program and card, and the severities are this project's.
https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
The catalog gives no action for 166 and above. Those follow their names in the driver's nverror.h.
"""

import re
from typing import Literal

from msgspec import Struct

from gpuwatch.model.finding import Confidence, NextAction, Severity
from gpuwatch.model.gpu import DRAIN_AND_RESET, DRAIN_P2P, NO_RECOVERY, REBOOT_NODE, RECOVER_IMEX_DOMAIN, RESET_GPU

# `either` is usually the program, though a failing card can cause it. `secondary` only accompanies another event.
Blame = Literal["program", "either", "card", "secondary"]
Remedy = Literal["debug", "restart", "watch", "links", "reset", "reboot", "cable", "service", "update", "none"]

RECOVERY_ACTION_XID = 154
_NVLINK_XIDS = range(144, 151)

_ACTIONS: dict[Remedy, str] = {
    "debug": "Run the program again with `CUDA_LAUNCH_BLOCKING=1`, or under `compute-sanitizer`, to find the kernel. "
    "Suspect the card only if other programs fail on it too.",
    "restart": "Restart the program. If it happens again on this GPU and not on others, test the card with "
    "`dcgmi diag -r 3`.",
    "watch": "Nothing is needed now. If it keeps happening, drain the GPU and test it with `dcgmi diag -r 3`.",
    "links": "Check the links with `nvidia-smi nvlink --status` and `nvidia-smi nvlink --errorcounters`. If one is "
    "down or jobs fail, drain the node and reset its GPUs.",
    "reset": "Drain the GPU and reset it with `sudo nvidia-smi --gpu-reset -i {gpu}`, or reboot the node. A reset "
    "fails while any monitor has the GPU open, so run `sudo gpuwatch release` first and stop the others. If the fault "
    "comes back, send `nvidia-bug-report.sh`'s output to the vendor.",
    "reboot": "Drain and reboot the node. If the fault comes back, check the card's power, cooling and seating, and "
    "send `nvidia-bug-report.sh`'s output to the vendor.",
    "cable": "Drain the node, turn it off, and check the card's power cables.",
    "update": "Check that the driver, the firmware and any guest's driver are versions that go together.",
    "service": "Take the GPU out of service, and send `nvidia-bug-report.sh`'s output to the vendor.",
    "none": "Nothing is needed for this code. Act on any other Xid that came with it.",
}
_NEXT_ACTIONS: dict[Remedy, NextAction] = {"reset": "reset", "reboot": "reboot", "service": "replace"}


def next_action_for(remedy: Remedy) -> NextAction:
    return _NEXT_ACTIONS.get(remedy, "inspect")


def action_for(remedy: Remedy, gpu: object = None) -> str:
    """What to do, as a finding's `fix`. `gpu` is the card's index, UUID or bus id, where it is known."""
    return _ACTIONS[remedy].format(gpu="GPU" if gpu is None else gpu)


class Xid(Struct, frozen=True):
    code: int
    meaning: str  # a noun phrase: f"Xid {code}, {meaning}"
    blame: Blame
    remedy: Remedy
    severity: Severity
    confidence: Confidence = "high"  # how sure `blame` is

    @property
    def kind(self) -> str:
        """The kind of finding. A secondary code has severity `info`, and so never alerts on its own."""
        return "hardware_fault" if self.blame == "card" else "kernel_fault"

    @property
    def needs_repair(self) -> bool:
        """The card stays unfit until it is reset, rebooted or replaced."""
        return self.remedy in ("reset", "reboot", "cable", "service")

    def action(self, gpu: object = None) -> str:
        return action_for(self.remedy, gpu)


def _group(
    blame: Blame, remedy: Remedy, severity: Severity, confidence: Confidence, meanings: dict[int, str]
) -> dict[int, Xid]:
    return {code: Xid(code, meaning, blame, remedy, severity, confidence) for code, meaning in meanings.items()}


_PROGRAM_BUGS = {
    13: "an exception in a kernel, such as an index out of range or an illegal instruction",
    31: "a kernel's access to an invalid address",
    43: "a program stopped by its own error, such as a device-side assert",
    69: "an invalid command from a program",
    **dict.fromkeys([11, 25], "an invalid command stream from a program"),
}
_FAILED_WORK = {
    8: "work that ran into the driver's timeout",
    32: "a corrupt command stream, from the program or from a poor PCIe link",
    60: "an exception in the video processor",
    80: "data corrupted on its way to the GPU",
    109: "a context switch that timed out",
    137: "an illegal access to another GPU's memory over NVLink",
    159: "a failed access to the host's memory over the link to the CPU",
    **dict.fromkeys([39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)], "an exception in a copy engine"),
    **dict.fromkeys([68, 83, 84, 88, 89, 96, 97, 98], "an exception in a video decoder"),
    **dict.fromkeys([47, 65, 73, 142], "an exception in a video encoder"),
    **dict.fromkeys([82, *range(99, 106)], "an exception in a JPEG decoder"),
    **dict.fromkeys([86, 139], "an exception in the optical flow engine"),
}
_SECONDARY = {
    45: "the clean-up after an earlier error or a killed program",
    154: "a change in the recovery action that the driver asks for",
    174: "the silent end of a program whose channel was reset",
    **dict.fromkeys([14, 106, 107], "a test message"),
}
_NOTICES = {
    44: "a fault during a context switch",
    63: "a bad part of memory marked for remapping at the next reset",
    93: "wear of the card's InfoROM beyond its limit",
    121: "a corrected error on the link to the CPU",
    141: "an error on CUDA's fast path",
    160: "a memory channel marked for retirement",
    **dict.fromkeys([37, 38], "an error in the driver's firmware"),
    **dict.fromkeys([66, 67], "an illegal access by the driver"),
    **dict.fromkeys([152, 153], "an error in the deep learning accelerator"),
    **dict.fromkeys(range(162, 166), "a change in the state of the power smoothing circuit"),
}
_WEAR = {
    92: "a high rate of corrected memory errors",
    157: "a faulty unit that could not be retired",
    161: "a faulty memory channel that could not be retired",
    176: "a high rate of corrected PCIe errors",
}
_NEED_RESET = {
    46: "a GPU that stopped processing",
    48: "an uncorrectable (double-bit) memory error",
    62: "a halt of an internal microcontroller",
    64: "a failure to remap a bad part of memory",
    95: "an uncontained memory error, which affects every program on the card",
    110: "a security fault in the card's firmware",
    119: "a timeout of the card's firmware (GSP)",
    120: "an error in the card's firmware (GSP)",
    136: "an NVLink that failed to train",
    140: "a memory error that the driver could not recover from",
    143: "a failure to initialize the GPU",
    155: "an NVLink that was taken down",
    158: "a fatal timeout inside the GPU",
    169: "a halt of the security microcontroller",
    171: "an uncorrectable error in the card's main memory",
    172: "an uncorrectable error in on-chip memory",
    175: "an error in the memory system that stopped the card's firmware",
}
_NEED_REBOOT = {
    79: "a GPU that fell off the bus",
    151: "a failed key rotation in confidential computing",
    167: "a fatal PCIe timeout",
    173: "a fatal failure of the link to the CPU (C2C)",
}

XIDS: dict[int, Xid] = {
    **_group("program", "debug", "warning", "high", _PROGRAM_BUGS),
    **_group("either", "restart", "warning", "medium", _FAILED_WORK),
    **_group("secondary", "none", "info", "low", _SECONDARY),
    **_group("card", "watch", "info", "medium", _NOTICES),
    **_group("card", "watch", "warning", "high", _WEAR),
    **_group("card", "restart", "warning", "high", {94: "a memory error that was contained to one program"}),
    **_group("card", "links", "critical", "medium", {74: "an NVLink error"}),
    # Most of these are corrected by the link itself. The kernel log says which are fatal.
    **_group("card", "links", "warning", "medium", dict.fromkeys(_NVLINK_XIDS, "an NVLink error")),
    **_group("card", "links", "warning", "medium", dict.fromkeys([166, 170], "an error in NVLink's encryption")),
    **_group("card", "update", "warning", "medium", {78: "a virtual GPU that could not start"}),
    **_group("card", "reset", "warning", "medium", {168: "bad memory that leaves the card with less capacity"}),
    **_group("card", "reset", "warning", "high", {156: "a faulty unit marked for retirement at the next reset"}),
    **_group("card", "reset", "critical", "high", _NEED_RESET),
    **_group("card", "reboot", "critical", "high", _NEED_REBOOT),
    **_group("card", "cable", "critical", "high", {54: "a power cable that is not connected to the card"}),
}


# What the driver may ask for, by the value of `Gpu.recovery_action`, with the words that Xid 154 uses for it.
_RECOVERY_REQUESTS: dict[int, tuple[str, str, Remedy, Severity]] = {
    REBOOT_NODE: ("reboot", "a reboot", "reboot", "critical"),
    DRAIN_AND_RESET: ("drain and reset", "a drain and a GPU reset", "reset", "critical"),
    RESET_GPU: ("reset", "a GPU reset", "reset", "critical"),
    DRAIN_P2P: ("p2p", "an end to its peer-to-peer traffic", "reset", "critical"),
    RECOVER_IMEX_DOMAIN: ("imex", "a recovery of its IMEX domain", "links", "warning"),
}


def recovery_request(action: int | None) -> Xid | None:
    """The Xid 154 that announces this recovery action, or None if the driver asks for nothing that we know."""
    if action not in _RECOVERY_REQUESTS:
        return None
    _, what, remedy, severity = _RECOVERY_REQUESTS[action]
    return Xid(RECOVERY_ACTION_XID, f"the driver's request for {what}", "card", remedy, severity)


def recovery_action_in(message: str) -> int:
    """Reads "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"."""
    asked = message.lower().rpartition(" to ")[2]
    return next((action for action, (words, *_) in _RECOVERY_REQUESTS.items() if words in asked), NO_RECOVERY)


def xid(code: int, message: str | None = None) -> Xid:
    """Any code has an answer. `message` is the kernel log's text, on which the meaning of a few codes depends."""
    if code == RECOVERY_ACTION_XID and message and (request := recovery_request(recovery_action_in(message))):
        return request
    if code in _NVLINK_XIDS and message and re.search(r"(?<![\w-])Fatal\b", message):
        return Xid(code, "a fatal NVLink error", "card", "reset", "critical")
    return XIDS.get(code) or Xid(code, "an error that gpuwatch has no entry for", "card", "watch", "warning", "low")
