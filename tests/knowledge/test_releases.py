import re

import pytest

from gpuwatch.knowledge.bad_releases import bad_releases, bugs_in
from gpuwatch.knowledge.cards import architecture_of, find_card
from gpuwatch.knowledge.cuda import arch_fit, code_fit, cuda_of_driver, cuda_release, driver_fit, releases, releases_for
from gpuwatch.knowledge.libraries import cuda_of_old_wheel, cudnn_fit, first_cudnn_for, torch_wheel_for
from gpuwatch.knowledge.versions import parse_packed, parse_version
from gpuwatch.model.kinds import KINDS


@pytest.mark.parametrize(
    ("cuda", "capability", "fit"),
    [
        ((8, 0, 61), (7, 0), "ptx_only"),
        ((9, 0), (7, 0), "native"),
        ((11, 7), (8, 9), "compatible"),
        ((11, 7), (9, 0), "ptx_only"),
        ((11,), (9, 0), "native"),
        ((11, 1), (8, 7), "ptx_only"),
        ((12, 1), (12, 0), "ptx_only"),
        ((12,), (3, 7), "dropped"),
        ((13, 0), (7, 0), "dropped"),
        ((99, 0), (7, 0), None),
        ((), (7, 0), None),
    ],
)
def test_a_cuda_release_against_a_card(cuda, capability, fit):
    assert arch_fit(cuda, capability) == fit


def test_machine_code_without_ptx_does_not_reach_the_next_generation():
    assert code_fit([(8, 0), (8, 6)], [], (9, 0)) == "too_old"
    assert code_fit([(8, 6)], [], (8, 0)) == "dropped"


@pytest.mark.parametrize(
    ("cuda", "driver", "fit"),
    [
        ((12, 4), "550.54.15", "fits"),
        ((12, 8), "535.104.05", "minor_compatible"),
        ((12,), "525.60.13", "fits"),
        ((13,), "575.57.08", "too_old"),
        ((10, 2), "418.67", "too_old"),
        ((9, 2), "396.24.10", "fits"),
    ],
)
def test_a_cuda_release_against_a_driver(cuda, driver, fit):
    assert driver_fit(cuda, cuda_of_driver(driver)) == fit


@pytest.mark.parametrize("driver", [None, "", "N/A", "999.1", "100.1"])
def test_a_driver_outside_the_table_has_no_known_cuda(driver):
    assert cuda_of_driver(driver) == ()


def test_releases_and_their_drivers_only_go_up():
    assert list(releases()) == sorted(releases(), key=lambda release: release.version)
    assert list(releases()) == sorted(releases(), key=lambda release: parse_version(release.driver))
    assert cuda_release((12, 8, 1)).minimum_driver == "525.60.13"
    assert [releases_for((7, 0))[end].version for end in (0, -1)] == [(9, 0), (12, 9)]


def test_the_table_agrees_with_what_nvcc_13_0_lists():
    list_gpu_code = "sm_75 sm_80 sm_86 sm_87 sm_88 sm_89 sm_90 sm_100 sm_110 sm_103 sm_120 sm_121"
    assert set(map(parse_packed, list_gpu_code.split())) == set(cuda_release((13, 0)).capabilities)


@pytest.mark.parametrize(
    ("cudnn", "capability", "fit"),
    [
        ((6, 0, 21), (7, 0), "too_old"),
        ((7,), (7, 5), "native"),
        ((7, 6), (8, 0), "too_old"),
        ((9,), (7, 0), "native"),
        ((9, 10), (7, 0), "native"),
        ((9, 11), (7, 0), "dropped"),
        ((9,), (14, 0), None),
        ((2,), (5, 0), None),
    ],
)
def test_cudnn_against_a_card(cudnn, capability, fit):
    assert cudnn_fit(cudnn, capability) == fit


def test_the_first_cudnn_for_volta_is_7():
    assert first_cudnn_for((7, 0)) == (7, 0)


def test_only_an_old_release_of_a_framework_tells_its_cuda():
    versions = [(0, 12), (1, 4, 1), (1, 12), (1, 15), (2, 4)]
    assert [cuda_of_old_wheel("tensorflow", one) for one in versions] == [(), (8, 0), (9, 0), (10, 0), ()]


@pytest.mark.parametrize(
    ("cards", "driver_cuda", "tag"),
    [
        ([(12, 0)], (12, 8), "cu128"),
        ([(12, 0)], (13, 0), "cu130"),
        ([(7, 0)], (13, 0), "cu126"),
        ([(8, 0)], (11, 4), "cu118"),
    ],
)
def test_the_recommended_wheel_runs_on_card_and_driver(cards, driver_cuda, tag):
    assert torch_wheel_for(cards, driver_cuda).tag == tag


def test_no_wheel_serves_both_pascal_and_blackwell():
    assert torch_wheel_for([(6, 1), (12, 0)]) is None


def test_a_bug_has_its_versions_and_its_cards():
    assert "miscompiles" in bugs_in("cuda", (9, 1, 85))[0].problem
    assert bugs_in("cuda", (9, 2)) == bugs_in("nccl", (9, 1)) == []
    (bug,) = bugs_in("cuda", (12, 1))
    assert bug.affects_card("NVIDIA H20", (9, 0))
    assert not bug.affects_card("NVIDIA H200", (9, 0))


@pytest.mark.parametrize("bug", bad_releases(), ids=lambda bug: f"{bug.component}-{bug.first}")
def test_every_known_bug_is_well_formed(bug):
    assert bug.affects(parse_version(bug.first))
    assert bug.kind in KINDS
    assert not re.search(bug.output_pattern, "Epoch 3: loss 0.25")
    assert all(find_card(card) or architecture_of(parse_version(card)) for card in bug.cards)
