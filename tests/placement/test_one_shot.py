from itertools import pairwise

import pytest

from benchmarks.score import read_labels
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.detect.placement import ONE_SHOT_KINDS
from gpuwatch.pipeline.one_shot import check_once
from tests.placement.nodes import Node, gist, idle
from tests.support.system import RECORDINGS

# Its problem begins after the samples that are looked at.
NEEDS_WATCHING = {"comes-and-goes.jsonl.gz"}


def table(rows, utilization=None, command="python"):
    """What a pasted nvidia-smi table says: `rows` has each process's MiB by GPU."""
    node = Node(gpus=8)
    for index, card in enumerate(node.cards):
        card["utilization"] = None if utilization is None else utilization.get(index, 0)
    unknown = {"ppid": None, "user": None, "uid": None, "env": None, "cgroup": None, "start_time": None}
    pids = [node.run(command, {gpu: idle(size, sampled=None) for gpu, size in row.items()}, **unknown) for row in rows]
    return node, pids


def loud(node):
    return [finding for finding in check_once([node.snapshot()], Settings()).findings if finding.severity != "info"]


@pytest.mark.parametrize(
    ("rows", "utilization", "strays"),
    [
        ([{0: 4903}, {0: 725, 1: 4903}, {0: 725, 2: 4903}], None, [1, 2]),
        ([{0: 13266}, {0: 1952, 1: 11742}, {0: 1952, 2: 11502}], {0: 100, 1: 100, 2: 89}, [1, 2]),
        ([{0: 30000}, {0: 5200, 1: 30000}, {0: 5200, 2: 30000}], {0: 90, 1: 90, 2: 0}, [1, 2]),
        ([{0: 567, 1: 4211}], {1: 91}, [0]),
        ([{0: 410, 6: 26504, 7: 25420}, {0: 31192}], {0: 60, 6: 55}, [0]),
        ([{0: 9000}, {0: 9000}, {4: 9000}, {4: 500, 5: 9000}, {4: 500, 6: 9000}], {0: 9, 4: 9, 5: 9, 6: 9}, [3, 4]),
    ],
)
def test_one_table_shows_strays_with_less_confidence(rows, utilization, strays):
    node, pids = table(rows, utilization)
    [finding] = loud(node)
    assert (finding.kind, finding.confidence) == ("stray_context", "medium")
    assert list(finding.pids) == [pids[row] for row in strays]


@pytest.mark.parametrize(
    ("rows", "utilization"),
    [
        pytest.param([{0: 2513, 1: 2819, 2: 2819, 3: 3561}], {1: 24, 2: 8}, id="model parallel"),
        pytest.param([{0: 61000, 1: 61000, 2: 1750}], {0: 87}, id="a small last stage"),
        pytest.param([{0: 61000, 1: 61000, 2: 800}], {0: 87}, id="a tiny last stage"),
        pytest.param([{0: 800, 1: 61000}], {0: 12, 1: 87}, id="alone on an active GPU"),
        pytest.param([{3: 9000, 0: 900, 1: 900}], {3: 87, 1: 40}, id="replicas"),
        pytest.param([{0: 15000, 1: 50000}, {0: 30000}], {0: 90, 1: 90}, id="a second model beside a stranger"),
        pytest.param([{0: 500, 1: 9000}], {}, id="nothing works yet"),
        pytest.param([{0: 500, 1: 900}], {1: 50}, id="both small"),
        pytest.param([{0: 410, 1: 410, 2: 410, 3: 20000}], {3: 60}, id="a probe at start-up"),
        pytest.param([{0: 9000, 1: 500}, {0: 500, 1: 9000}], {0: 90, 1: 90}, id="peers"),
        pytest.param([{0: 78000, 1: 77900}], {0: 87}, id="claimed up front"),
    ],
)
def test_one_table_accuses_no_look_alike(rows, utilization):
    assert loud(table(rows, utilization)[0]) == []


def test_memory_with_no_process_is_orphaned_unless_a_busy_node_lists_none_at_all():
    node, _ = table([{1: 451}], {})
    node.unlisted[0] = 11_409
    assert [gist(finding) for finding in loud(node)] == [("orphan_memory", "warning", [0], [])]
    node, _ = table([], {1: 90})
    node.unlisted = {0: 11_409, 1: 11_409}
    assert loud(node) == []


@pytest.mark.parametrize("label", read_labels(RECORDINGS / "placement"), ids=lambda label: label["file"])
def test_any_two_samples_of_a_recording_accuse_only_the_guilty(label):
    snapshots = list(read_recording(RECORDINGS / "placement" / label["file"])[1])[:20]
    guilty = {(gpu, pid) for want in label["expect"] for gpu in want["gpus"] for pid in want["pids"] or [None]}
    accused = set()
    for pair in pairwise(snapshots):
        findings = [
            finding for finding in check_once(pair, Settings(), ONE_SHOT_KINDS).findings if finding.severity != "info"
        ]
        accused |= {(*finding.gpus, pid) for finding in findings for pid in finding.pids or [None]}
    assert accused == (set() if label["file"] in NEEDS_WATCHING else guilty)


@pytest.mark.parametrize(
    ("rows", "command", "is_suspected"),
    [
        pytest.param([{0: 10321}, {0: 1251, 1: 10305}], "python", True, id="on another rank's GPU"),
        pytest.param([{0: 500, 1: 900}], "python", True, id="a small model"),
        pytest.param([{0: 416, 3: 522}], "python", True, id="GPUs that are not adjacent"),
        pytest.param([{0: 416, 1: 522}], "python a.py --device cuda:1", True, id="asked for another GPU"),
        pytest.param([{0: 416, 1: 522}], "python", False, id="a small split model"),
        pytest.param([{0: 1500, 1: 9000}], "python", False, id="larger than a bare context"),
        pytest.param([{0: 900, 1: 500}], "python", False, id="not on cuda:0"),
    ],
)
def test_a_likely_stray_on_the_default_device_is_only_info(rows, command, is_suspected):
    node, pids = table(rows, command=command)
    findings = check_once([node.snapshot()], Settings()).findings
    assert list(map(gist, findings)) == ([("stray_context", "info", [0], pids[-1:])] if is_suspected else [])
    assert node.changes() == []


def test_a_symptom_is_not_reported_beside_its_cause():
    node, _ = table([], {})
    node.unlisted[0] = 11_409
    assert [finding.kind for finding in loud(node)] == ["orphan_memory"]
    node.cards[0]["row_remap_failed"] = True
    assert [finding.kind for finding in loud(node)] == ["hardware_fault"]
