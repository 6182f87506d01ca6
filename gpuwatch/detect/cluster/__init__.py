"""The detectors that the hub runs, for what no single node can see."""

from typing import Any

from gpuwatch.detect.base import ClusterDetector
from gpuwatch.detect.cluster.clock_skew import ClockSkew
from gpuwatch.detect.cluster.duplicate_node import DuplicateNode
from gpuwatch.detect.cluster.hub_overloaded import HubOverloaded
from gpuwatch.detect.cluster.node_down import NodeDown
from gpuwatch.detect.cluster.stalled_job import StalledAcrossNodes
from gpuwatch.detect.cluster.straggler.detector import Straggler

DETECTORS: list[type[ClusterDetector[Any]]] = [
    NodeDown,
    HubOverloaded,
    ClockSkew,
    DuplicateNode,
    StalledAcrossNodes,
    Straggler,
]
