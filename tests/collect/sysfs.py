"""Builds the parts of sysfs that the agent reads."""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def port(root, device, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", link_layer="InfiniBand", **counters):
    counters = {"link_downed": 0, "symbol_error": 0, "port_rcv_errors": 0} | counters
    folder = root / "class/infiniband" / device / "ports/1"
    write(folder, {"state": state, "rate": rate, "link_layer": link_layer})
    write(folder / "counters", counters)
    return folder


def slot(root, address, width, name):
    bridge = root / f"devices/pci0000:00/0000:00:{name:02x}.0"
    write(bridge, {"max_link_width": width, f"{address}/max_link_width": 16})
    write(root / "bus/pci/slots", {f"{name}/address": address.removesuffix(".0")})
    (root / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "bus/pci/devices" / address).symlink_to(bridge / address)


def nvswitch(root):
    (root / "bus/pci/drivers/nvidia-nvswitch/0000:05:00.0").mkdir(parents=True)
