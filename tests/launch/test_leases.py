import fcntl
import json
import os
import signal
import sys
import threading

import pytest

from gpuwatch.collect.leases import PREFIX
from gpuwatch.collect.procfs import read_stat
from gpuwatch.launch.leasing import LeaseFolder
from tests.launch.rig import card, leases_in, uuid
from tests.support.system import GPUWATCH, need_program, need_root, wait_for

NOBODY, DAEMON = 65534, 1


def as_user(uid):
    """Keeps only the right to read, since the checkout and its Python may be closed to other users."""
    rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [need_program("setpriv"), f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *rights, *GPUWATCH]


def test_twenty_simultaneous_launches_never_share_a_gpu(rig, tmp_path):
    # mkdir is atomic, and fails if another command is on that GPU. Nobody leaves until all eight are taken.
    script = 'G=$CUDA_VISIBLE_DEVICES; mkdir "$G" || exit 9; until [ -e go ]; do sleep 0.2; done; sleep 0.2; rmdir "$G"'
    launchers = [rig.start("--wait", "--", "sh", "-c", script, cwd=tmp_path) for _ in range(20)]
    first_lines = [launcher.stderr.readline() for launcher in launchers]
    wait_for(lambda: len(list(tmp_path.glob("[0-7]"))) == 8)
    assert sorted(lease.gpu_uuids for lease in rig.leases()) == [(uuid(index),) for index in range(8)]
    assert sum("waiting for 1 GPU" in line for line in first_lines) >= 12
    (tmp_path / "go").touch()
    assert [launcher.wait(120) for launcher in launchers] == [0] * 20
    assert list(rig.folder.iterdir()) == []


def test_claims_that_race_never_both_succeed(tmp_path):
    holders, overlaps = [], []

    def compete(book):
        for _ in range(300):
            if claim := book.claim(["GPU-a"]):
                holders.append(claim)
                book.others()
                overlaps.append(len(holders) > 1)
                holders.pop()
                claim.close()

    threads = [threading.Thread(target=compete, args=[LeaseFolder(tmp_path)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert overlaps
    assert not any(overlaps)


def test_two_users_respect_each_others_leases_and_outlive_them(rig):
    need_root()
    rig.show(card(0), card(1))
    rig.folder.rmdir()
    rig.folder.parent.chmod(0o1777)
    first, _, first_gpus = rig.hold(launcher=as_user(NOBODY), umask=0o077)
    _, _, second_gpus = rig.hold(launcher=as_user(DAEMON))
    assert (first_gpus, second_gpus) == (["0"], ["1"])
    assert {lease.user for lease in rig.leases()} == {"nobody", "daemon"}
    assert {path.stat().st_mode & 0o7777 for path in (rig.folder, *rig.folder.iterdir())} == {0o1777, 0o644}

    refused = rig.run("true", launcher=as_user(DAEMON))
    assert refused.returncode == 75
    assert f"GPU 0: leased by nobody, pid {first.pid}" in refused.stderr
    os.killpg(first.pid, signal.SIGKILL)  # which leaves a file that the other user cannot remove
    assert rig.hold("--wait", launcher=as_user(DAEMON))[2] == ["0"]


def test_a_run_inside_a_run_shares_out_only_the_outer_lease(rig):
    rig.hold("--gpus", 3)
    outer = ["--gpus", 2, "env", "-u", "CUDA_VISIBLE_DEVICES", *GPUWATCH, "run"]
    assert rig.run(*outer, "printenv", "CUDA_VISIBLE_DEVICES").stdout == "3\n"
    assert "outside the lease that this runs in" in rig.run(*outer, "--gpus", 3, "true").stderr


def test_ctrl_c_ends_the_wait_without_a_trace(rig):
    rig.show(card(0, [{"pid": 1, "memory_used": 1 << 33}]))
    process = rig.start("--wait", "true")
    assert "waiting for 1 GPU (GPU 0: in use" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert (process.stderr.read(), process.wait()) == ("", -signal.SIGINT)


@pytest.fixture
def plant(tmp_path):
    """Writes a lease file by hand, and holds its lock."""
    files = []

    def plant(content, locked=True):
        path = tmp_path / f"{PREFIX}{len(files)}"
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        files.append(path.open())
        if locked:
            fcntl.flock(files[-1], fcntl.LOCK_EX)
        return path

    yield plant
    for file in files:
        file.close()


def honest_record(**changes):
    return {"pid": os.getpid(), "start_ticks": read_stat(os.getpid()).start_ticks, "uuids": ["GPU-a"]} | changes


def test_a_lease_counts_only_while_it_is_locked(tmp_path, plant):
    dead = plant(honest_record(uuids=["GPU-b"]), locked=False)
    live = plant(honest_record(user="someone else", from_a_newer_version=1))
    (lease,) = leases_in(tmp_path)
    assert (lease.pid, lease.gpu_uuids, lease.user) == (os.getpid(), ("GPU-a",), live.owner())
    LeaseFolder(tmp_path)
    assert (dead.exists(), live.exists()) == (False, True)


def test_rubbish_in_the_folder_neither_counts_nor_blocks_nor_is_written_to(tmp_path, plant):
    for content in [
        b"",
        b"\xff\0",
        b'{"pid":1,"uuids":["\xff"]}',
        b'{"x":' + b"[" * 15000,
        b"9" * 10**6,
        [],
        {"pid": 1},
    ]:
        plant(content)
    plant(honest_record(pid=-1))
    plant(honest_record(uuids=["GPU-a\x1b[2J"]))
    target = plant(honest_record()).rename(tmp_path / "precious")
    (tmp_path / f"{PREFIX}link").symlink_to(target)
    (tmp_path / f"{PREFIX}folder").mkdir()
    os.mkfifo(tmp_path / f"{PREFIX}fifo")
    assert leases_in(tmp_path) == ()
    LeaseFolder(tmp_path).claim(["GPU-a"]).close()
    assert json.loads(target.read_text()) == honest_record()


def test_a_lease_cannot_speak_for_a_stranger(tmp_path, plant):
    need_root()
    plant(honest_record(start_ticks=1))
    os.chown(plant(honest_record()), NOBODY, NOBODY)
    assert leases_in(tmp_path) == ()


def test_a_folder_that_cannot_be_used_is_named(rig):
    assert leases_in(sys.executable) == leases_in("/no/such/folder") == ()
    result = rig.run("true", env={"GPUWATCH_LEASES_DIR": "/no/such/folder"})
    assert result.returncode == 2
    assert "cannot keep leases in /no/such/folder: No such file" in result.stderr
