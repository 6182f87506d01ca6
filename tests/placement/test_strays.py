import pytest

from gpuwatch.model.gpu import MigInstance
from tests.placement.nodes import Node, Use, busy, docker_cgroup, gist, idle, slurm_cgroup, uuid

SPAWNED = "python -c 'from multiprocessing.spawn import spawn_main' --multiprocessing-fork"


def strays_on_first(size, **options):
    return lambda rank: {0: idle(size, **options)} | {rank: busy(30_000, **options)}


@pytest.mark.parametrize("size", [70, 250, 518, 1100, 1952, 2048])
@pytest.mark.parametrize("shared", [False, True])
def test_an_idle_context_away_from_the_work_is_a_stray(size, shared):
    node = Node()
    pid = node.run("python train.py", {2: busy(9000), 0: idle(size)})
    if shared:
        node.run("python other.py", {0: busy(40_000)}, user="user2")
    alert = node.one_alert()
    assert gist(alert) == ("stray_context", "warning", [0], [pid])
    assert (alert.wasted_bytes, alert.at_risk) == (size << 20, ())
    assert "`CUDA_VISIBLE_DEVICES=2`" in alert.fix


@pytest.mark.parametrize(("interval", "fires", "clears"), [(1, 18, 30), (10, 20, 30), (60, 60, 0), (300, 300, 0)])
def test_it_fires_and_clears_at_any_interval(interval, fires, clears):
    node, end = Node(), max(60, 2 * interval)
    node.run("python train.py", {2: busy(9000), 0: idle(410, until=end)})
    changes = node.changes(2 * end, interval)
    assert [(at, alert.state) for at, alert in changes] == [(fires, "firing"), (end + clears, "resolved")]


@pytest.mark.parametrize(
    ("options", "kind", "advice"),
    [
        ({}, "torchrun", 'set_device(int(os.environ["LOCAL_RANK"]))'),
        ({"variables": "mpi"}, "mpi", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ({"variables": "mpi", "command": "./solver"}, "mpi", "cudaSetDevice"),
        ({"variables": None, "command": SPAWNED}, "spawn", "set_device(rank)"),
        ({"variables": None, "command": "VLLM::Worker_TP"}, "vllm", "plugins"),
        ({"variables": None, "command": "ray::Actor.step"}, "ray", "num_gpus"),
        ({"variables": None}, "siblings", "set_device(rank)"),
        ({"parent": lambda rank: 900 + rank}, "torchrun", "set_device"),
        ({"parent": lambda rank: 900 + rank, "variables": "mpi"}, "mpi", "set_device"),
        ({"parent": lambda rank: 900 + rank, "variables": "srun"}, "slurm_claim", "SLURM_LOCALID"),
        ({"variables": None, "command": lambda rank: f"'trainer: worker {rank}'"}, "siblings", "cudaSetDevice"),
        ({"libraries": ("/site/jax_plugins/xla_cuda_plugin.so",)}, "torchrun", "local_device_ids"),
        ({"cgroup": slurm_cgroup(7), "env": {"SLURM_JOB_GPUS": "0,1,2,3"}}, "slurm", "set_device"),
        ({"cgroup": docker_cgroup()}, "docker", "set_device"),
    ],
)
def test_the_ranks_of_any_launcher_get_one_alert_with_their_own_fix(options, kind, advice):
    node = Node()
    pids = node.ranks(strays_on_first(600), **options)
    alert = node.one_alert(40)
    assert gist(alert) == ("stray_context", "warning", [0], pids[1:])
    assert (alert.job.kind, alert.wasted_bytes) == (kind, 1800 << 20)
    assert advice in alert.fix


def test_one_context_the_other_way_does_not_make_strays_peers():
    node = Node()
    pids = node.ranks(lambda rank: {0 if rank else 1: idle(600), rank: busy(30_000)})
    assert {alert.gpus: list(alert.pids) for _, alert in node.loud(40)} == {(0,): pids[1:], (1,): pids[:1]}


def test_two_runs_that_stray_onto_one_gpu_get_an_alert_each():
    node = Node(gpus=6)
    first = node.ranks(lambda rank: {0: idle(500), 2 + rank: busy(9000)}, count=2, parent=900)
    second = node.ranks(lambda rank: {0: idle(500), 4 + rank: busy(9000)}, count=2, parent=901)
    assert sorted(list(alert.pids) for _, alert in node.changes(40)) == [first, second]


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("variables", ["torchrun", None])
def test_a_checkpoint_on_another_ranks_gpu_is_a_stray_whatever_its_size(count, variables):
    node = Node()
    pids = node.ranks(strays_on_first(12_000), count, variables=variables)
    alert = node.one_alert(40)
    assert gist(alert) == ("stray_context", "warning", [0], pids[1:])
    assert "map_location" in alert.fix


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("gpu", [0, 2])
def test_helpers_with_contexts_are_strays(count, gpu):
    node = Node()
    parent = node.run("python train.py", {2: busy(9000)})
    helpers = [node.run("python train.py", {gpu: idle(518)}, parent=parent) for _ in range(count)]
    alert = node.one_alert(40)
    assert gist(alert) == ("stray_context", "warning", [gpu], helpers)
    assert "DataLoader" in alert.fix


def test_a_parents_context_is_sent_only_when_it_is_on_someone_elses_gpu():
    for gpu, severity in [(1, "info"), (0, "warning")]:
        node = Node()
        node.run("python other.py", {0: busy(9000)}, user="user2")
        parent = node.run("python main.py", {gpu: idle(518)})
        node.ranks(lambda rank: {1 + rank: busy(9000)}, 2, SPAWNED, parent, variables=None)
        assert gist(node.one_alert(40)) == ("stray_context", severity, [gpu], [parent])


def test_a_stray_turns_critical_when_a_neighbour_fills_the_card_and_does_not_flap():
    node = Node()
    node.run("python train.py", {2: busy(9000), 0: idle(518)})
    spikes = lambda time: 81_000 if time % 120 in range(60, 70) else 40_000  # noqa: E731
    neighbour = node.run("python other.py", {0: busy(spikes)}, user="user2", until=400)
    changes = node.changes(480)
    assert [(at, alert.severity) for at, alert in changes] == [(20, "warning"), (60, "critical"), (432, "warning")]
    assert len({alert.id for _, alert in changes}) == 1
    assert changes[1].alert.at_risk[0].pids == (neighbour,)


def test_ranks_that_fill_their_own_card_squeeze_nobody_else():
    node = Node(total=32_000)
    node.ranks(strays_on_first(600))
    assert node.one_alert(40).severity == "warning"


@pytest.mark.parametrize("pause", [lambda rank: True, lambda rank: rank > 0], ids=["all paused", "rank 0 evaluates"])
def test_a_stray_stays_reported_while_the_ranks_wait(pause):
    node = Node()
    node.ranks(lambda rank: {0: idle(600)} | {rank: Use(30_000, works=lambda time: time < 40 or not pause(rank))})
    assert node.one_alert(400, 10).state == "firing"


def test_one_kernel_that_may_have_been_the_contexts_making_only_delays_the_alert():
    node = Node()
    pid = node.run("python train.py", {2: busy(9000), 0: Use(518, works=lambda time: time == 0)})
    assert gist(node.one_alert(within=92)) == ("stray_context", "warning", [0], [pid])


@pytest.mark.parametrize("gpu", [0, 3], ids=["the default GPU", "another"])
def test_that_kernel_delays_nothing_if_the_making_was_seen(gpu):
    node = Node()
    pid = node.run("python train.py", {2: busy(9000), gpu: Use(518, works=lambda time: time == 8)}, since=8)
    assert gist(node.one_alert(within=8 + 30)) == ("stray_context", "warning", [gpu], [pid])


@pytest.mark.parametrize(
    ("command", "others", "fires"),
    [
        ("python a.py", {0: busy(30_000)}, 20),
        ("python a.py", {0: busy(75_000)}, 60),
        ("python a.py", {0: busy(30_000), 1: busy(30_000)}, 60),
        ("python a.py --gpus 0,1", {0: busy(30_000), 1: busy(30_000)}, 20),
        ("python a.py", {0: busy(75_000), 1: idle(1952)}, 20),
    ],
)
def test_a_large_context_waits_only_where_it_may_be_the_end_of_a_split_model(command, others, fires):
    node = Node()
    node.run(command, others | {3: idle(1952)})
    node.run("python b.py", {3: busy(30_000)}, user="user2")
    assert [at for at, alert in node.loud(64) if alert.gpus == (3,)] == [fires]


@pytest.mark.parametrize(("reading", "lasts_until"), [("utilization", 60), ("sm_activity", 78)])
def test_a_neighbour_that_leaves_does_not_clear_the_stray(reading, lasts_until):
    node = Node()
    node.cards[0][reading] = lambda time: 80 if time <= lasts_until else 0  # the reading outlasts the process
    node.run("python other.py", {0: busy(9000)}, user="user2", until=60)
    node.run("python train.py", {2: busy(9000), 0: idle(518)})
    assert node.one_alert(200, 2).state == "firing"


@pytest.mark.parametrize("sampled", [None, False], ids=["not reported", "never sampled"])
def test_without_utilization_for_processes_a_telling_shape_is_enough(sampled):
    node = Node()
    pids = node.ranks(strays_on_first(1952, sampled=sampled))
    alert = node.one_alert(40)
    assert (gist(alert), alert.confidence) == (("stray_context", "warning", [0], pids[1:]), "medium")


@pytest.mark.parametrize("sampled", [None, False], ids=["not reported", "never sampled"])
def test_without_utilization_local_rank_shows_the_strays_of_a_small_model(sampled):
    node = Node()
    pids = node.ranks(lambda rank: {0: idle(830, sampled=sampled)} | {rank: busy(1500, sampled=sampled)})
    assert gist(node.one_alert(40)) == ("stray_context", "warning", [0], pids[1:])


def test_without_utilization_or_local_rank_such_sizes_may_be_split_models():
    node = Node()
    for gpu in (1, 2, 3):
        node.run("python a.py", {0: idle(830, sampled=None), gpu: busy(1500, sampled=None)})
    assert node.loud(60) == []


def test_a_last_stage_that_sparse_samples_seldom_catch_at_work_stays_quiet():
    node = Node()
    node.run("python a.py", {0: busy(60_000), 1: Use(900, works=lambda time: time % 84 == 14, sampled=False)})
    assert node.loud(280, interval=14) == []


def test_a_claim_on_every_card_is_shown_at_once_and_sent_after_the_idle_time():
    node = Node(gpus=2)
    node.run("python train.py", {0: busy(78_000), 1: idle(77_950)})
    changes = node.changes(1900, 60)
    assert [(at, alert.severity, alert.gpus) for at, alert in changes] == [(60, "info", (1,)), (1800, "warning", (1,))]
    assert "TF_FORCE_GPU_ALLOW_GROWTH" in changes[0].alert.fix


@pytest.mark.parametrize(
    ("command", "options", "fix"),
    [
        ("./darknet -gpus 3,2", {}, "`CUDA_VISIBLE_DEVICES=3,2` with `-gpus 0,1`"),
        ("python a.py --gpu_ids 2 3", {}, "`CUDA_VISIBLE_DEVICES=2,3` with `--gpu_ids 0 1`"),
        (
            "python a.py --gpus=1,2",
            {"env": {"CUDA_VISIBLE_DEVICES": "0,2,3"}},
            "`CUDA_VISIBLE_DEVICES=2,3` with `--gpus=0,1`",
        ),
        ("python a.py --gpus 2", {}, "`CUDA_VISIBLE_DEVICES=2,3` and have it use devices 0 to 1"),
        ("python a.py", {"cgroup": docker_cgroup()}, f"`CUDA_VISIBLE_DEVICES={uuid(2)},{uuid(3)}`"),
    ],
)
def test_the_fix_speaks_in_the_processs_own_numbers(command, options, fix):
    node = Node()
    node.run(command, {0: idle(410), 2: busy(9000), 3: busy(9000)}, **options)
    assert fix in node.one_alert(24).fix


def seldom(time):
    return time % 44 == 40


def last_stage_alone_and_never_sampled(node):
    node.run("python a.py", {1: busy(60_000), 0: Use(900, works=lambda time: time % 16 == 12, sampled=False)})


def last_stage_beside_a_neighbour(node):
    node.run("python a.py", {0: busy(60_000), 1: busy(60_000), 2: busy(1750, sampled=seldom)})
    node.run("python b.py", {2: busy(30_000)}, user="user2")


def last_stage_beside_an_idle_notebook(node):
    node.run("python a.py", {0: busy(60_000), 1: busy(1750, sampled=False)})
    node.run("python -m ipykernel_launcher", {1: idle(20_000)}, user="user2")


def model_loading_gpu_by_gpu(node):
    def filling(start):
        return lambda time: 500 + 1000 * min(max(time - start, 0), 60)

    node.run("python a.py", {gpu: Use(filling(60 * gpu), works=lambda t, gpu=gpu: t >= 60 * gpu) for gpu in range(4)})


def last_stage_first_sampled_well_after_the_load(node):
    body = Use(lambda time: 500 + 1000 * min(time, 60), works=True)
    node.run("python a.py", {0: body, 1: Use(900, works=lambda time: time > 60, sampled=lambda time: time % 44 == 16)})
    node.run("python b.py", {1: busy(30_000)}, user="user2")


def slow_start_up(node):
    node.run("python a.py", {0: Use(500, works=lambda time: time > 100), 1: Use(600, works=lambda time: time > 100)})


def small_evaluator_on_another_gpu(node):
    node.run("python a.py", {1: busy(30_000), 0: Use(1500, works=lambda time: time % 44 == 8)})


def small_model_that_rests_while_the_large_one_trains(node):
    node.run("python a.py", {1: busy(30_000), 0: Use(1500, works=lambda time: time % 200 < 30)})


def several_gpus_for_each_rank(node):
    node.ranks(lambda rank: {2 * rank: busy(30_000), 2 * rank + 1: idle(14_000)}, count=2)


def a_reference_model_that_the_ranks_share(node):
    node.ranks(lambda rank: {rank: busy(30_000), 3: idle(14_000)}, count=3)


def several_ranks_on_each_gpu(node):
    node.ranks(lambda rank: {rank // 4: busy(900, sampled=lambda time: time % 44 == 4 * rank)}, count=8)


def peer_contexts_on_every_gpu(node):
    node.ranks(lambda rank: {gpu: idle(520) for gpu in range(4)} | {rank: busy(30_000)})


def peer_contexts_in_a_ring(node):
    node.ranks(lambda rank: {(rank + 1) % 4: idle(520), rank: busy(30_000)}, variables=None)


def lightning_ranks_waiting_for_their_parent(node):
    parent = node.run("python train.py", {0: busy(9000)})
    for rank in (1, 2, 3):
        node.run("python train.py", {rank: idle(518)}, parent=parent, env={"LOCAL_RANK": str(rank)})


def children_that_take_turns(node):
    parent = node.run("python train.py", {0: busy(9000)})
    for turn in range(4):
        node.run(
            "python train.py", {0: busy(900, sampled=lambda time, turn=turn: time % 44 == 12 * turn + 4)}, parent=parent
        )


def an_evaluator_child_with_a_model(node):
    node.run("python train.py", {0: idle(1800)}, parent=node.run("python train.py", {0: busy(30_000)}))


def two_notebooks_in_one_slurm_job(node):
    server = node.run("python jupyter-lab", cgroup=slurm_cgroup(7))
    node.run("python -m ipykernel_launcher", {0: busy(9000)}, parent=server, cgroup=slurm_cgroup(7))
    node.run("python -m ipykernel_launcher", {0: idle(518)}, parent=server, cgroup=slurm_cgroup(7))


def a_second_model_beside_another_program_in_one_container(node):
    node.run("python distill.py", {0: idle(15_000), 1: busy(50_000)}, cgroup=docker_cgroup())
    node.run("python serve.py", {0: busy(30_000)}, cgroup=docker_cgroup())


def a_small_model_of_each_rank_on_one_gpu(node):
    node.ranks(lambda rank: {0: busy(900, sampled=seldom if rank else True), 1 + rank: busy(30_000)}, count=3)


def mps_clients(node):
    node.run("nvidia-cuda-mps-server", {0: busy(60), 1: busy(60)}, user="root")
    node.run("python a.py", {0: busy(9000, sampled=False), 1: busy(1900, sampled=False)})
    node.run("python b.py", {1: busy(9000, sampled=False, kind="mps")}, env={"CUDA_VISIBLE_DEVICES": "0"}, user="user2")


def replicas_with_no_utilization_for_processes(node):
    node.run("python a.py", {3: busy(9000, sampled=None)} | {gpu: busy(900, sampled=None) for gpu in range(3)})
    node.run("python b.py", {0: busy(30_000, sampled=None)}, user="user2")


def replicas_of_which_one_is_seldom_sampled(node):
    node.run("python a.py", {3: busy(9000), 1: busy(900), 0: busy(900, sampled=seldom)})
    node.run("python b.py", {0: busy(30_000)}, user="user2")


def small_jobs_in_mig_instances(node):
    node.cards[0] |= {"utilization": None, "mig_instances": (MigInstance(uuid="MIG-a"), MigInstance(uuid="MIG-b"))}
    node.run("python a.py", {0: busy(9000, sampled=None, mig_uuid="MIG-a")}, env={"CUDA_VISIBLE_DEVICES": "MIG-a"})
    node.run(
        "python b.py", {0: busy(300, sampled=None, mig_uuid="MIG-b")}, env={"CUDA_VISIBLE_DEVICES": "1"}, user="user2"
    )


def a_window_on_the_display(node):
    node.run("/usr/lib/xorg/Xorg", {0: idle(400, kind="graphics")}, user="root")
    node.run("python view.py", {1: busy(9000), 0: idle(90, kind="graphics")})
    node.run("firefox", {0: busy(300, kind="graphics")}, env={"CUDA_VISIBLE_DEVICES": "1"})


def a_gpu_that_the_command_asks_for(node):
    node.run("python a.py --gpus 0,1", {0: idle(900), 1: busy(30_000)})


def nvidias_own_daemons(node):
    node.run("/usr/bin/nv-hostengine", {0: idle(400), 1: busy(500)}, user="root")


@pytest.mark.parametrize(
    "arrange",
    [
        last_stage_alone_and_never_sampled,
        last_stage_beside_a_neighbour,
        last_stage_beside_an_idle_notebook,
        model_loading_gpu_by_gpu,
        last_stage_first_sampled_well_after_the_load,
        slow_start_up,
        small_evaluator_on_another_gpu,
        small_model_that_rests_while_the_large_one_trains,
        several_gpus_for_each_rank,
        a_reference_model_that_the_ranks_share,
        several_ranks_on_each_gpu,
        peer_contexts_on_every_gpu,
        peer_contexts_in_a_ring,
        lightning_ranks_waiting_for_their_parent,
        children_that_take_turns,
        an_evaluator_child_with_a_model,
        two_notebooks_in_one_slurm_job,
        a_second_model_beside_another_program_in_one_container,
        a_small_model_of_each_rank_on_one_gpu,
        mps_clients,
        replicas_with_no_utilization_for_processes,
        replicas_of_which_one_is_seldom_sampled,
        small_jobs_in_mig_instances,
        a_window_on_the_display,
        a_gpu_that_the_command_asks_for,
        nvidias_own_daemons,
    ],
)
def test_look_alikes_stay_quiet(arrange):
    node = Node()
    arrange(node)
    assert [alert.summary for _, alert in node.loud(260)] == []
