"""A command in a real pseudo-terminal, whose screen is read through a terminal emulator."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time

import pyte


class Terminal:
    def __init__(self, command, env=None, columns=80, rows=24):
        self.screen, self.output = pyte.Screen(columns, rows), b""
        self._stream = pyte.ByteStream(self.screen)
        self._ours, theirs = pty.openpty()
        self.resize(columns, rows)
        inherited = {name: value for name, value in (env or os.environ).items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            env=inherited | {"TERM": "xterm-256color"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    @property
    def text(self):
        return "\n".join(self.screen.display)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def read(self, timeout):
        """Takes in what arrives until the command pauses for that long."""
        with contextlib.suppress(OSError):  # the command has ended
            while select.select([self._ours], [], [], timeout)[0]:
                data = os.read(self._ours, 65536)
                self.output += data
                self._stream.feed(data)

    def wait_for(self, *texts, without=(), timeout=60):
        """Returns the screen's text once it has all of `texts` and none of `without`."""
        deadline = time.monotonic() + timeout
        while True:
            has_ended = self.process.poll() is not None
            self.read(0.01)
            screen = self.text
            if all(text in screen for text in texts) and not any(text in screen for text in without):
                return screen
            assert time.monotonic() < deadline and not has_ended, f"waiting for {texts} without {without}:\n{screen}"

    def wait_for_exit(self):
        while self.process.poll() is None:
            self.read(0.05)
        return self.process.returncode
