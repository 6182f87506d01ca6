"""Lists, wildcards and host lists, checked against Slurm's own scontrol."""

import subprocess
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.patterns import compile_pattern, escape, expand_hostlist, node_matches
from tests.support.system import need_program

HOSTLISTS = [
    *("gpu[01-02]", "a, b", "a b", "a,,b", "gpu[8-11]", "gpu[08-100]", "gpu[1-03]", "gpu[001-2]", "[1-2]"),
    *("r[1-2]n[1,3]", "cpu1,gpu[01-04,7,19-21],x9", "dgx-a100-[0-17]", "n[1-2][10-11]"),
]


def test_host_lists_name_the_hosts_that_scontrol_prints(tmp_path):
    (conf := tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    command = [need_program("scontrol"), "show", "hostnames"]
    printed = {
        text: subprocess.check_output([*command, text], env={"SLURM_CONF": str(conf)}, text=True).split()
        for text in HOSTLISTS
    }
    everyone = {host for hosts in printed.values() for host in hosts}
    for text, hosts in printed.items():
        assert sorted(expand_hostlist(text)) == sorted(hosts)
        assert {host for host in everyone if node_matches(host, text)} == set(hosts), text


@given(st.integers(0, 1200), st.integers(0, 1200), st.integers(1, 4))
def test_a_range_matches_its_numbers_and_no_others(low, size, width):
    hostlist = f"cpu1,r[1-2]n[{low:0{width}}-{low + size:0{width}}]x"
    matched = [number for number in range(2500) if node_matches(f"r2n{number:0{width}}x", hostlist)]
    assert matched == list(range(low, low + size + 1))


@given(st.text("ab", max_size=6), st.lists(st.sampled_from(["a", "b", "*", "?", "[ab]", "[!a]"]), max_size=6))
def test_wildcards_work_as_in_a_shell(name, tokens):
    assert node_matches(name, "".join(tokens)) == fnmatchcase(name, "".join(tokens))


@given(st.text("a1-,*?[]! \\", min_size=1, max_size=8).filter(lambda name: name == name.strip()))
def test_any_text_matches_itself_and_matches_nothing_else_once_escaped(name):
    assert compile_pattern(name).matches(name)
    escaped = compile_pattern(escape(name))
    assert escaped.matches(name)
    assert [other for other in ("a", "1", "aa", "a1", name + "a") if escaped.matches(other) and other != name] == []


@pytest.mark.parametrize(
    ("hostlist", "complaint"),
    [
        ("gpu[3-1]", "low to high"),
        ("gpu[1,]", "low to high"),
        ("gpu[1-", "unpaired"),
        ("gpu[]", "empty"),
        ("gpu[1-999999999]", "more than 10000"),
        ("r[1-200]n[1-200]", "more than 10000"),
        ("[1][1][1][1][1]", "more than 4 ranges"),
    ],
)
def test_a_bad_host_list_is_refused_with_its_cause(hostlist, complaint):
    with pytest.raises(ValueError, match=complaint):
        expand_hostlist(hostlist)
