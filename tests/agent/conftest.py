import pytest

from tests.nvml_stub.node import StubNode, read_recording
from tests.support.system import RECORDINGS


@pytest.fixture
def darknet():
    """A node on which the stray is there. `frames[-1]` is after it has gone."""
    header, frames = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
    with StubNode(header, frames) as node:
        node.frames = frames
        yield node
