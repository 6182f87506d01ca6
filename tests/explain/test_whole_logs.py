"""Which of a log's errors ended the job. The logs are composed, in the shapes that each launcher prints."""

import json
import re

import pytest

from benchmarks.score import CASES
from gpuwatch.explain.diagnose import diagnose_text, explain_text
from tests.support.system import run_gpuwatch

OOM = (CASES / "incidents/070.txt").read_text().splitlines()[-1]
TABLE = (CASES / "logs/frozen-is-no-hang.txt").read_text().partition("\n")[2]
EMPTY_LIST = (CASES / "logs/job-prints-its-source.txt").read_text().split("\n", 3)[3].partition("step 100")[0]
OLD_DRIVER = "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040).\n"
NO_GPU_NOISE = "E tensorflow/stream_executor/cuda/cuda_driver.cc:271] failed call to cuInit: CUDA_ERROR_NO_DEVICE\n"
TIMEOUT = (
    "[rank1]:[E ProcessGroupNCCL.cpp:632] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=97, "
    "OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600041 milliseconds before timing out.\n"
)
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON node01 CANCELLED AT 2026-01-05T10:00:00 DUE TO TIME LIMIT ***\n"
NCCL_LAST_ERROR = "ncclSystemError: System call failed.\nLast error:\nNET/IB : Unable to open device mlx5_0\n"
FINISHED = "{'train_runtime': 11174.9, 'epoch': 10.0}\n"


def steps(count, first=1):
    return "".join(f"step {step} loss {1 / step:.4f}\n" for step in range(first, first + count))


def traceback(error, rank=None, outermost="<module>", script="train.py"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/work/{script}", line 212, in {outermost}',
        "    main()",
        '  File "/env/lib/python3.12/site-packages/torch/nn/module.py", line 9, in forward',
        "    return call(*args)",
        "           ^^^^^^^^^^^",
        error,
    ]
    return "".join(("" if rank is None else f"[rank{rank}]: ") + line + "\n" for line in lines)


def caught(error):
    return traceback(error, outermost="evaluate")


def torchrun(code=1, rank=0):
    return (
        f"E0105 10:00:01.000 41 api.py:869] failed (exitcode: {code}) local_rank: {rank} (pid: 78) of binary: python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:", script="bin/torchrun")
        + f"=====\ntrain.py FAILED\nRoot Cause (first observed failure):\n  rank : {rank} (local_rank: {rank})\n"
    )


KEY = "KeyError: 'labels'"
PROGRAM_ERRORS = {
    "torchrun": (traceback(KEY, 2) + traceback(KEY, 3) + torchrun(rank=2), f"Ranks 2 and 3 failed with: {KEY}"),
    "module with a digit": (traceback("urllib3.exceptions.ProtocolError: gone"), "urllib3.exceptions.ProtocolError"),
    "behind a host's name": (re.sub("(?m)^", "gpu7.example.org: ", traceback(KEY)), f"failed with: {KEY}"),
    "timeout printed first": (TIMEOUT + traceback(KEY, 0) + torchrun(), f"Rank 0 failed with: {KEY}"),
    "others step on": (steps(9) + traceback(KEY, 0) + steps(3, 10) + TIMEOUT, f"Rank 0 failed with: {KEY}"),
    "peer's socket closes": (
        traceback("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer", 1) + traceback(KEY, 0),
        f"Rank 0 failed with: {KEY}",
    ),
    "spawn": (
        traceback("torch.multiprocessing.spawn.ProcessRaisedException:")
        + "\n-- Process 3 terminated with the following error:\n"
        + caught(KEY),
        f"Rank 3 failed with: {KEY}",
    ),
    "data loader": (
        traceback("KeyError: Caught KeyError in DataLoader worker process 0.") + "Original " + caught(KEY),
        f"failed with: {KEY}",
    ),
    "ray": (traceback("ray.exceptions.RayTaskError(KeyError): ray::main()") + caught(KEY).partition("\n")[2], KEY),
    "chained": (
        caught("OSError: 401")
        + "\nDuring handling of the above exception, another exception occurred:\n\n"
        + traceback("OSError: gated repo"),
        "OSError: gated repo",
    ),
    "hydra": (caught("omegaconf.errors.MissingMandatoryValue: lr") + "Set HYDRA_FULL_ERROR=1\n", "MissingMandatory"),
    "buffer flushed at exit": (caught(KEY) + "Set the environment variable HYDRA_FULL_ERROR=1\n" + steps(200), KEY),
    "script says finished": (caught(KEY) + "Training finished\n", KEY),
    "rich": (f"╭─ Traceback (most recent call last) ─╮\n│ /a/b.py:9 in <module> │\n╰─╯\n{KEY}\n" + "x\n" * 99, KEY),
    "old spawn": (traceback("Exception:") + "\n-- Process 1 terminated with the following error:\n" + caught(KEY), KEY),
    "crash before timeouts": ("srun: error: node01: task 2: Segmentation fault\n" + TIMEOUT, "Rank 2 died"),
    "wrong device after noise": (NO_GPU_NOISE + traceback("RuntimeError: Expected 'cuda' but found 'cpu'"), "'cpu'"),
    "second attempt under torchrun": (traceback("NameError: x", 0) + torchrun() + traceback(KEY, 0) + torchrun(), KEY),
    "no usual suffix": (traceback("StopIteration"), "StopIteration"),
    "message below": (traceback("RuntimeError: Error(s) in loading state_dict:\n\tMissing key(s): fc"), "key(s): fc"),
    "logger's prefix": ("".join(f"12:00 | stderr | {line}\n" for line in traceback(KEY).splitlines()), KEY),
    "ignored at exit": (traceback(KEY) + "Exception ignored in: <function A.__del__>\n" + caught("OSError: x"), KEY),
    "bar redrawn": (" 10/99 [00:10<01:00]\r 11/99 [00:11<01:00]" + traceback(KEY) + " 12/99 [00:12<01:00]\n", KEY),
    "wandb's summary": (traceback(KEY) + "wandb: epoch 3 loss 1.2\nwandb: epoch 4 loss 1.1\nJob finished\n", KEY),
    "after caught OOMs": (caught(OOM) * 70 + steps(5) + traceback(KEY), KEY),
    "after a warning": (OLD_DRIVER + traceback(KEY), KEY),
    "after TensorFlow's noise": (NO_GPU_NOISE + traceback(KEY), KEY),
    "after its own table": (EMPTY_LIST + traceback(KEY), KEY),
    "second attempt": (traceback("NameError: name 'x'") + "starting\n" + traceback(KEY), f"failed with: {KEY}"),
    "next command fails too": (traceback(KEY) + traceback("OSError: no model", script="eval.py"), KEY),
    "far from the end": (steps(9000) + traceback(KEY, 0) + "NCCL INFO waiting for peers\n" * 20_000 + TIMEOUT, KEY),
    "argument": ("usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --lr\n", "unrecognized arguments"),
    "shell": ("/var/spool/slurm_script: line 9: torchrun: command not found\n", "torchrun: command not found"),
    "full disk": (steps(3) + "cp: error writing 'a.pt': No space left on device\n", "No space left"),
    "abort": (
        "terminate called after throwing an instance of 'std::out_of_range'\n  what():  map::at\nAborted\n",
        "failed with: map::at",
    ),
    "crash": (steps(3) + "run.sh: line 4: 811 Segmentation fault (core dumped) python a.py\n", "Segmentation fault"),
    "unknown CUDA error": (traceback("RuntimeError: CUDA error: capture was invalidated"), "capture was invalidated"),
    "only the launcher's report": (torchrun(rank=5), "Rank 5 failed, and this text has the report"),
}


@pytest.mark.parametrize(("log", "words"), PROGRAM_ERRORS.values(), ids=PROGRAM_ERRORS)
def test_the_programs_own_error_is_the_only_finding(log, words):
    [finding], failed, _ = diagnose_text(log)
    assert (finding.kind, finding.severity, failed) == ("program_error", "info", True)
    assert words in finding.summary
    assert "paste" not in finding.fix


def test_the_programs_own_line_is_quoted_and_not_the_librarys():
    [finding] = explain_text(traceback(KEY))
    assert finding.evidence == ('line 2: File "/work/train.py", line 212, in <module>', f"line 7: {KEY}")


def test_the_last_words_before_a_launchers_report_are_quoted():
    [finding] = explain_text("No data in /scratch\nsrun: error: node01: task 0: Exited with exit code 1\n")
    assert finding.evidence[0] == "line 1: No data in /scratch"


OTHER_CAUSES = {
    "OOM behind torchrun": (traceback(OOM, 1) + TIMEOUT + torchrun(), ["oom_fragmentation"]),
    "OOM after caught ones": (caught(OOM) * 70 + steps(5) + traceback(OOM), ["oom_fragmentation"]),
    "OOM after noise": (NO_GPU_NOISE + traceback(OOM), ["oom_fragmentation"]),
    "warning that mattered": (OLD_DRIVER + traceback("RuntimeError: No CUDA GPUs are available"), ["driver_too_old"]),
    "killed by the kernel": (steps(3) + torchrun(code=-9), ["oom_host"]),
    "time limit": (OLD_DRIVER + steps(3) + TIME_LIMIT + torchrun(code=-9), ["scheduler_kill"]),
    "error while stopping": (steps(3) + TIME_LIMIT + traceback("OSError: handle is closed"), ["scheduler_kill"]),
    "output flushed after it": (TIME_LIMIT + steps(500), ["scheduler_kill"]),
    "hung until the limit": (traceback(KEY, 0) + TIME_LIMIT, ["program_error", "scheduler_kill"]),
    "error after its own timeout": (TIMEOUT + traceback("RuntimeError: stage failed", 1), ["collective_timeout"]),
    "timeout, then the limit": (TIMEOUT + TIME_LIMIT, ["collective_timeout"]),
    "next command after a kill": ("run.sh: line 4: 811 Killed python a.py\n" + traceback(KEY), ["oom_host"]),
    "wrapped by Ray": (
        caught("RuntimeError: The actor failed to import:")
        + caught("ImportError: libcudnn.so.8: cannot open shared object file"),
        ["library_mismatch"],
    ),
    "PBS": ("=>> PBS: job killed: walltime 3611 exceeded limit 3600\n", ["scheduler_kill"]),
    "PBS, for memory": ("=>> PBS: job killed: mem job total 9000 kb exceeded limit 8000 kb\n", ["oom_host"]),
    "vLLM names its device": (
        traceback(
            "ValueError: Free memory on device cuda:3 (10.0/40.0 GiB) on startup is less than desired GPU memory "
            "utilization (0.9, 36.0 GiB)."
        ),
        ["oom_neighbour"],
    ),
    "bare OOM in a pass": (traceback("RuntimeError: CUDA error: out of memory"), ["oom_capacity", "oom_neighbour"]),
    "NCCL's last error": (steps(3) + NCCL_LAST_ERROR, ["network_fault"]),
    "NCCL's last error, after a rank's own": (traceback(KEY, 0) + NCCL_LAST_ERROR, ["program_error"]),
    "LSF": (
        traceback("KeyboardInterrupt") + "TERM_RUNLIMIT: job killed after reaching LSF run time limit.\n",
        ["scheduler_kill"],
    ),
    "evicted": ("Reason: Evicted\nMessage: The node was low on resource: ephemeral-storage.\n", ["scheduler_kill"]),
    "evicted for RAM": ("Reason: Evicted\nMessage: The node was low on resource: memory.\n", ["oom_host"]),
    "link before timeouts": ((CASES / "logs/ib-retry-exceeded.txt").read_text() + TIMEOUT, ["network_fault"]),
    "switch before timeouts": (TIMEOUT + "SXid (PCI:0000:04:00.0): 20034, Fatal, Link 30 LTSSM\n", ["fabric_fault"]),
}


@pytest.mark.parametrize(("log", "kinds"), OTHER_CAUSES.values(), ids=OTHER_CAUSES)
def test_the_cause_is_given_without_its_consequences(log, kinds):
    assert [finding.kind for finding in explain_text(log)] == kinds


HEALTHY = {
    "warning": OLD_DRIVER + steps(2),
    "noise": NO_GPU_NOISE + "GPU available: False\n" + steps(2),
    "caught exception": caught(KEY) + steps(2),
    "ignored at exit": steps(3) + "Exception ignored in: <function A.__del__>\n" + caught("OSError: x"),
    "shell's complaint": "run.sh: line 2: conda: command not found\n" + "copying\n" * 9,
    "thread fails at exit": steps(3) + FINISHED + "Exception in thread Thread-2:\n" + caught("OSError: x"),
    "requeued": TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION") + steps(5) + FINISHED,
    "source": 'assert ok, "CUDA error: out of memory"\nlog.error(f"No CUDA GPUs are available")\n',
    "own table": EMPTY_LIST + " 1/9 [00:01<00:08]\r 2/9 [00:02<00:07]\n",
    "Hungarian": "Hungarian matcher\n" + TABLE,
    "frozen": "The encoder is frozen\n" + TABLE,
}


@pytest.mark.parametrize("log", HEALTHY.values(), ids=HEALTHY)
def test_what_a_job_survived_is_no_finding(log):
    assert diagnose_text(log) == ([], False, "")


def test_a_table_is_still_read_when_it_follows_the_log_or_a_hang_is_named():
    assert [finding.kind for finding in explain_text(steps(3) + "It hung.\n" + TABLE)] == ["stalled_job"]


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (caught(OOM) + steps(5), "oom_fragmentation"),
        (traceback(KEY) + steps(5) + FINISHED, "program_error"),
        ("Skipping b.pt: CUDA error: invalid device ordinal\nWrote scores.csv\n", "invalid_ordinal"),
        (EMPTY_LIST + "Reading the training set from the disk\n" * 20, "orphan_memory"),
    ],
    ids=["caught shortage", "earlier command", "skipped item", "own table"],
)
def test_an_error_that_the_job_recovered_from_is_mentioned_and_is_no_failure(log, kind):
    [finding], failed, _ = diagnose_text(log)
    assert (finding.kind, finding.severity, failed) == (kind, "info", False)
    assert "The log goes on" in finding.evidence[-1]


@pytest.mark.parametrize(
    ("log", "words"),
    [(steps(3) + FINISHED, "No failure found"), (steps(3) + traceback("KeyboardInterrupt"), "stopped from outside")],
)
def test_the_command_says_that_nothing_failed_and_asks_for_nothing(log, words):
    said = " ".join(run_gpuwatch("explain", "-", input=log).stdout.split())
    assert words in said
    assert "paste" not in said


def test_json_says_that_a_job_was_interrupted():
    answer = json.loads(run_gpuwatch("explain", "-", "--json", input=traceback("KeyboardInterrupt")).stdout)
    assert answer["findings"] == []
    assert "line 7: KeyboardInterrupt" in answer["note"]


@pytest.mark.parametrize(
    ("line", "peer"),
    [
        ("NCCL WARN socketStartConnect: Connect to fe80::9:a2%ib1<17943> failed : abort", "fe80::9:a2%ib1, port 17943"),
        (
            "TimeoutError: The client socket has timed out after 9s while trying to connect to (n1, 4839).",
            "n1, port 4839",
        ),
        ("NCCL WARN NET/IB : Got completion from peer 192.0.2.5<442> with error 12, opcode 0", "192.0.2.5, port 442"),
        ("OSError: The server socket has failed to listen on any address. Failed to bind to [::]:4479 (", "port 4479"),
    ],
)
def test_a_network_fault_names_the_peer_and_the_port(line, peer):
    [finding] = explain_text(line)
    assert finding.kind == "network_fault"
    assert peer in finding.summary


@pytest.mark.parametrize(
    ("completed", "words"), [(-1, "first collective never finished"), (40, "40 collectives had worked"), (None, None)]
)
def test_only_completed_collectives_are_said_to_have_worked(completed, words):
    last = f"last enqueued NCCL work: 97, last completed NCCL work: {completed}.\n" if completed else ""
    [finding] = explain_text(TIMEOUT + last)
    reasoning = [line for line in finding.evidence if not line.startswith("line")]
    assert [words in line for line in reasoning] == ([True] if words else [])


def test_an_invalid_device_after_good_batches_is_not_blamed_on_numbering():
    error = traceback("RuntimeError: CUDA error: invalid device ordinal")
    assert explain_text(error)[0].kind == "invalid_ordinal"
    kinds = [finding.kind for finding in explain_text(steps(100) + error)]
    assert kinds == ["kernel_fault", "hardware_fault"]


@pytest.mark.parametrize(
    "launch",
    ["I set CUDA_VISIBLE_DEVICES=6,7, and ran -gpus 6,7.", "(CUDA_VISIBLE_DEVICES is 6,7. It has -gpus 6,7)"],
)
def test_punctuation_is_no_part_of_a_list_of_gpus(launch):
    [finding] = explain_text(f"{launch}\nCUDA Error: invalid device ordinal")
    assert "`CUDA_VISIBLE_DEVICES=6,7` and use `-gpus 0,1`" in finding.fix
