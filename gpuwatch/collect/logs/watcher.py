"""The sampling thread's side of reading logs. It does no I/O: it hands processes to followers, and collects answers."""

import functools
import time
from collections import deque

from msgspec import structs

from gpuwatch.collect.logs.explainer import Explainer
from gpuwatch.collect.logs.followed import Tail
from gpuwatch.collect.logs.follower import Follower, LogWatch
from gpuwatch.config.settings import Settings
from gpuwatch.model.exits import ProcessExit
from gpuwatch.model.snapshot import Snapshot

# Each process takes up to three descriptors, and each user a thread.
_MAX_PROCESSES_PER_USER, _MAX_PROCESSES, _MAX_USERS = 128, 256, 64
# A post-mortem waits this long for the log. An answer that comes later still replaces it.
_MAX_AWAITED_SECONDS = 15
# A process that is still alive this long after it left the GPUs is probably not exiting, and is not waited for.
_MAX_TEARDOWN_SECONDS = 5
# A process can hang in its exit, or on a lost GPU until NCCL's 10 minute timeout.
_MAX_FOLLOWED_OFF_GPU_SECONDS = 900


class LogWatcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._followers: dict[int, Follower] = {}  # by uid
        self._explainer = Explainer()
        self._answers: deque[ProcessExit] = deque()
        self._seen: set[tuple[int, int | None]] = set()

    def attach(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot with what has been learnt from logs since the previous one."""
        on_gpu = {allocation.pid for gpu in snapshot.gpus for allocation in gpu.allocations or ()}
        self._follow_new(snapshot, on_gpu)
        now, growing, awaited = time.monotonic(), [], []
        for uid, follower in list(self._followers.items()):
            for watch in follower.watches:
                if watch.has_written:
                    watch.has_written = False
                    growing.append(watch.pid)
                watch.left_gpu_at = None if watch.pid in on_gpu else watch.left_gpu_at or now
                if watch.left_gpu_at is not None:
                    gone_for = now - watch.left_gpu_at
                    watch.is_done |= gone_for > _MAX_FOLLOWED_OFF_GPU_SECONDS
                    max_wait = _MAX_AWAITED_SECONDS if watch.has_exited else _MAX_TEARDOWN_SECONDS
                    if watch.has_log and not watch.is_answered and gone_for < max_wait:
                        awaited.append(watch.pid)
            follower.watches = [watch for watch in follower.watches if not watch.is_done]
            if follower.is_idle:
                self._followers.pop(uid).close()
        # Answers are taken last: a process that is no longer awaited must have its answer in this snapshot.
        exits = tuple(self._answers.popleft() for _ in range(len(self._answers)))
        return structs.replace(snapshot, growing_logs=tuple(growing), awaited_exits=tuple(awaited), exits=exits)

    def _follow_new(self, snapshot: Snapshot, on_gpu: set[int]) -> None:
        followed = {(w.pid, w.start_ticks) for follower in self._followers.values() for w in follower.watches}
        # A zombie can stay on a GPU after its log has been read, and must not be followed again.
        earlier, self._seen = self._seen, set()
        for process in snapshot.processes:
            uid, key = process.uid, (process.pid, process.start_ticks)
            if process.pid not in on_gpu or uid is None or process.start_ticks is None:
                continue
            if key not in earlier and key not in followed:
                if len(followed) >= _MAX_PROCESSES or not (follower := self._follower_with_room(uid)):
                    continue
                follower.follow(LogWatch(process.pid, process.start_ticks))
                followed.add((process.pid, process.start_ticks))
            self._seen.add(key)

    def _follower_with_room(self, uid: int) -> Follower | None:
        if uid not in self._followers and len(self._followers) < _MAX_USERS:
            self._followers[uid] = Follower(self._settings, functools.partial(self._explain, uid))
        follower = self._followers.get(uid)
        return follower if follower and len(follower.watches) < _MAX_PROCESSES_PER_USER else None

    def _explain(self, uid: int, watch: LogWatch, tail: Tail) -> None:
        def on_answer(answer: ProcessExit) -> None:
            if answer.findings or answer.killed or answer.oom_killed:
                self._answers.append(answer)
            watch.is_answered = True
            if answer.findings:
                watch.is_done = True

        self._explainer.submit(uid, tail, on_answer)

    def reconfigure(self, settings: Settings) -> None:
        """Processes that are already followed keep the logs that were found for them."""
        self._settings = settings
        for follower in self._followers.values():
            follower.settings = settings

    def close(self) -> None:
        self._explainer.close()
        while self._followers:
            self._followers.popitem()[1].close()
