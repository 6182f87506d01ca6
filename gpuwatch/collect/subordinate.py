"""Finds the user behind a subordinate uid, which is what a rootless container's `-u 1000` is on the host."""

import re

from gpuwatch.collect import procfs

_USER_MANAGER = re.compile(r"/user@([0-9]{1,10})\.service/")


def real_owner(pid: int, uid: int, cgroup: str | None) -> int:
    """The uid of whoever started the process: its own, unless it is in a user namespace that a user made."""
    uid_map = procfs.read_file(f"/proc/{pid}/uid_map")
    if not uid_map or uid_map == procfs.read_file("/proc/self/uid_map"):
        return uid
    return owner_in_namespace(uid, uid_map, cgroup)


def owner_in_namespace(uid: int, uid_map: bytes, cgroup: str | None) -> int:
    # A user may map only their own uid, which is a range of one, and their subordinate ranges.
    ranges = [words for words in map(bytes.split, uid_map.splitlines()) if len(words) == 3]
    single = {int(outside) for _, outside, count in ranges if count == b"1"}
    if len(single) == 1 and single != {0}:
        return single.pop()
    # Podman's `--userns=auto` leaves the user out of the map, but it runs under that user's systemd.
    manager = _USER_MANAGER.search(cgroup or "")
    return int(manager[1]) if manager else uid
