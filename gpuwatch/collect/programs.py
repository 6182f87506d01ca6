"""Runs another program with limits on its time and its output."""

import selectors
import subprocess
import time
from collections.abc import Mapping, Sequence

from gpuwatch.config.limits import size_in_words


def run_limited(command: Sequence[str], env: Mapping[str, str], seconds: float, max_bytes: int) -> tuple[int, str, str]:
    """Its status, output and error output. Raises OSError if it cannot start, and ValueError if it passes a limit."""
    deadline, too_slow = time.monotonic() + seconds, ValueError(f"no answer in {seconds:g} s")
    output, errors, pipe = bytearray(), bytearray(), subprocess.PIPE
    with (
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, bufsize=0) as process,
        selectors.PollSelector() as streams,
    ):
        try:
            assert process.stdout and process.stderr
            streams.register(process.stdout, selectors.EVENT_READ, (process.stdout, output))
            streams.register(process.stderr, selectors.EVENT_READ, (process.stderr, errors))
            while streams.get_map():
                if time.monotonic() >= deadline:
                    raise too_slow
                for key, _ in streams.select(deadline - time.monotonic()):
                    stream, received = key.data
                    received += (chunk := stream.read(64 * 1024))
                    if not chunk:
                        streams.unregister(stream)
                if len(output) + len(errors) > max_bytes:
                    raise ValueError(f"its answer is larger than {size_in_words(max_bytes)}")
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise too_slow from None
        finally:
            process.kill()
    return status, output.decode(errors="replace"), errors.decode(errors="replace")
