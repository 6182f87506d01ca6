import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.text import GIB, MIB, format_duration, format_size, listed, printable, program_name


def test_figures_read_as_people_say_them():
    assert [format_size(n) for n in (410 * MIB, 1952 * MIB, 30.46 * GIB, 80 * GIB)] == [
        "410 MiB", "1952 MiB", "30.5 GiB", "80 GiB",
    ]  # fmt: skip
    assert [format_duration(n) for n in (45, 720, 12600, 172800)] == ["45 s", "12 min", "3.5 h", "2 days"]
    assert [listed(range(n), limit=3) for n in (0, 1, 3, 9)] == ["", "0", "0, 1 and 2", "0, 1 and 7 more"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("./darknet detector train", "darknet"),
        ("/opt/env/bin/python3.11 -u src/train.py --lr 1", "train.py"),
        ("python -m vllm.entrypoints.api_server", "vllm.entrypoints.api_server"),
        ("python -W ignore -X faulthandler train.py", "train.py"),
        ("python -c pass", "python"),
        ("python -B -s -c load(private)", "python"),
        ("bash -lc ./train;private", "bash"),
        ("bash -euo pipefail -c private", "bash"),
        ("bash -e run.sh", "run.sh"),
        ("Rscript -e load(private)", "Rscript"),
        ("python train.py -c small.yaml", "train.py"),
        ("VLLM::Worker_TP0", "VLLM::Worker_TP0"),
        ("", "a process"),
    ],
)
def test_a_process_is_called_by_its_script(command, name):
    assert program_name(command.split()) == name


@given(st.text(st.characters(max_codepoint=0xE000)))
def test_printable_text_is_one_line_without_escapes(text):
    shown = printable(text + "\x1b[2J\n")
    assert shown.splitlines() == [shown]
    assert b"\x1b" not in shown.encode()
