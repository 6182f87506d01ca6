"""Nodes on which something must be reported. Each public function composes one kind of case."""

from benchmarks.composed.builder import SPAWNED, NodeBuilder, Use, listed

UNASSIGNED = ("unassigned_gpu",)


def _ranks_with_strays(s: NodeBuilder, gpus: list[int], stray: Use) -> list[dict[int, Use]]:
    return [{gpus[0]: stray} | {gpu: s.work()} for gpu in gpus]


def _fitting(s: NodeBuilder, mib: int) -> int:
    """How many ranks can each leave this much on a GPU that holds a model."""
    return max(2, min(s.count, (s.cards[0].mib - s.model - 1000) // mib))


def ranks_on_gpu_0(s: NodeBuilder) -> None:
    gpus = list(range(_fitting(s, s.context)))
    s.expect(0, s.ranks(_ranks_with_strays(s, gpus, s.bare()))[1:])


def ranks_on_the_first_visible_gpu(s: NodeBuilder) -> None:
    gpus = s.some(s.rng.choice((2, 3)))
    s.expect(gpus[0], s.ranks(_ranks_with_strays(s, gpus, s.bare()), env={"CUDA_VISIBLE_DEVICES": listed(gpus)})[1:])


def ranks_in_a_slurm_job(s: NodeBuilder) -> None:
    gpus = sorted(s.some(3))
    env, cgroup = s.slurm(gpus, constrained=s.rng.random() < 0.5)
    launcher = s.rng.choice(("srun", "torchrun", "mpi"))
    s.expect(gpus[0], s.ranks(_ranks_with_strays(s, gpus, s.bare()), launcher, env, cgroup=cgroup)[1:])


def ranks_in_a_container(s: NodeBuilder) -> None:
    gpus = sorted(s.some(3))
    env = {"NVIDIA_VISIBLE_DEVICES": s.rng.choice((listed(gpus), listed(s.uuids[gpu] for gpu in gpus), "void"))}
    s.expect(gpus[0], s.ranks(_ranks_with_strays(s, gpus, s.bare()), env=env, user=0, cgroup=s.container())[1:])


def ranks_that_start_late(s: NodeBuilder) -> None:
    uses = [{0: s.bare(since=20 + 4 * gpu)} | {gpu: s.work(since=20 + 4 * gpu)} for gpu in range(3)]
    s.expect(0, s.ranks(uses)[1:], since=24)


def ranks_sampled_as_they_start(s: NodeBuilder) -> None:
    uses = [{0: s.bare(since=20, blip=True)} | {gpu: s.work(since=20, ramp=40)} for gpu in range(3)]
    s.expect(0, s.ranks(uses)[1:], since=20)


def ranks_and_their_loaders(s: NodeBuilder) -> None:
    s.model //= 2
    gpus = [0, 1]
    ranks = s.ranks(_ranks_with_strays(s, gpus, s.bare()), "torchrun")
    loaders = [s.run({0: s.bare()}, {"LOCAL_RANK": rank}, parent=pid) for rank, pid in enumerate(ranks)]
    s.expect(0, ranks[1:] + loaders)


def ranks_two_to_a_gpu(s: NodeBuilder) -> None:
    s.expect(0, s.ranks([{0: s.bare()} | {rank // 2: s.work(0.5)} for rank in range(4)])[2:])


def ranks_with_two_gpus_each(s: NodeBuilder) -> None:
    s.expect(0, s.ranks([{0: s.work(), 1: s.work()}, {0: s.bare(), 2: s.work(), 3: s.work()}])[1:])


def ranks_of_a_small_model(s: NodeBuilder) -> None:
    model = Use(s.context + s.rng.randint(600, 2500), 0.9)
    s.expect(0, s.ranks([{0: s.bare()} | {gpu: model} for gpu in range(4)])[1:])


def ranks_all_away_from_gpu_0(s: NodeBuilder) -> None:
    if s.rng.random() < 0.5:
        s.neighbour(0)
    s.expect(0, s.ranks([{0: s.bare(), gpu: s.work()} for gpu in (1, 2, 3)]))


def two_jobs_with_strays(s: NodeBuilder) -> None:
    gpus = s.some(4)
    for own, user in ((gpus[:2], s.user), (gpus[2:], s.rng.choice((s.user, s.other)))):
        env = {"CUDA_VISIBLE_DEVICES": listed(own)}
        s.expect(own[0], s.ranks(_ranks_with_strays(s, own, s.bare()), env=env, user=user)[1:])


def two_users_on_gpu_0(s: NodeBuilder) -> None:
    users = zip(s.some(2, but=[0]), (s.user, s.other), strict=True)
    s.expect(0, [s.run({0: s.bare(), gpu: s.work()}, user=user) for gpu, user in users], at_most=2)


def checkpoint_copies(s: NodeBuilder) -> None:
    copy = Use(s.context + int(s.model * s.rng.uniform(0.1, 0.3)))
    gpus = s.some(min(4, _fitting(s, copy.mib)))
    launcher, env = s.rng.choice(("torchrun", "mpi")), {"CUDA_VISIBLE_DEVICES": listed(gpus)}
    s.expect(gpus[0], s.ranks(_ranks_with_strays(s, gpus, copy), launcher, env)[1:])


def stray_on_an_empty_gpu(s: NodeBuilder) -> None:
    stray, home = s.some(2)
    s.expect(stray, [s.run({stray: s.bare(), home: s.work()}, s.rng.choice(({}, None)))])


def stray_on_gpu_0_under_another_user(s: NodeBuilder) -> None:
    s.neighbour(0, s.model)
    s.expect(0, [s.run({0: s.bare(), s.some(1, but=[0])[0]: s.work()}, s.rng.choice(({}, None)))])


def stray_on_any_gpu_under_another_user(s: NodeBuilder) -> None:
    stray, home = s.some(2)
    s.neighbour(stray, s.model)
    s.expect(stray, [s.run({stray: s.bare(), home: s.work()}, s.rng.choice(({}, None)))])


def stray_sampled_as_it_is_made(s: NodeBuilder) -> None:
    if s.rng.random() < 0.5:
        s.neighbour(0)
    s.expect(0, [s.run({0: s.bare(since=20, blip=True), 2: s.work(since=20, ramp=40)})], since=20)


def stray_of_a_retitled_process(s: NodeBuilder) -> None:
    s.neighbour(1)
    s.expect(1, [s.run({1: s.bare(), 2: s.work(ramp=40), 3: s.work(ramp=40)}, None, "VLLM::EngineCore")])


def strays_on_every_gpu(s: NodeBuilder) -> None:
    home, shared = s.some(2)
    s.neighbour(shared)
    pid = s.run(dict.fromkeys(range(s.count), s.bare()) | {home: s.work(1.4)})
    for gpu in set(range(s.count)) - {home}:
        s.expect(gpu, [pid])


def stray_of_a_small_job(s: NodeBuilder) -> None:
    s.expect(0, [s.run({0: s.bare(), 2: Use(s.context + s.rng.randint(600, 2500), 0.8)})])


def stray_of_a_seldom_sampled_job(s: NodeBuilder) -> None:
    s.expect(0, [s.run({0: s.bare(), 2: s.work(duty=0.35)})])


def stray_despite_a_flag(s: NodeBuilder) -> None:
    stray = s.rng.choice((0, s.count - 1))
    gpus = sorted(s.some(2, but=[stray]))
    flags = (f"-gpus {listed(gpus)}", f"--gpu_ids={listed(gpus)}", f"--device cuda:{gpus[0]}", f"--gpu {gpus[0]}")
    flag = s.rng.choice(flags)
    s.neighbour(stray, s.cards[0].mib - s.context - 900)
    homes = {gpu: s.work(ramp=s.rng.choice((0, 40))) for gpu in (gpus if "," in flag else gpus[:1])}
    s.seconds = 220
    pid = s.run({stray: s.bare(until=100)} | homes, {}, f"./detector train {flag}")
    s.expect(stray, [pid], until=98, resolves_by=190)


def stray_that_comes_and_goes(s: NodeBuilder) -> None:
    stray, home = s.some(2)
    s.seconds = 220
    if s.rng.random() < 0.5:
        s.neighbour(stray)
    pid = s.run({stray: s.bare(since=40, until=110), home: s.work()})
    s.expect(stray, [pid], since=40, until=108, resolves_by=200)


def stray_through_a_pause(s: NodeBuilder) -> None:
    s.expect(0, [s.run({0: s.bare(), 3: s.work(quiet=(50, 130))})])


def loader_workers(s: NodeBuilder) -> None:
    (gpu,) = s.some(1)
    env = s.rng.choice(({}, {"CUDA_VISIBLE_DEVICES": gpu}, None))
    trainer, command = s.run({gpu: s.work()}, env), s.rng.choice(("python train.py", SPAWNED))
    workers = [s.run({gpu: s.bare()}, env, command, parent=trainer) for _ in range(_fitting(s, s.context))]
    s.expect(gpu, workers, ["stray_context"])


def loader_workers_on_gpu_0(s: NodeBuilder) -> None:
    trainer = s.run({2: s.work()})
    s.expect(0, [s.run({0: s.bare()}, parent=trainer) for _ in range(s.rng.randint(2, 4))])


def egl_on_another_gpu(s: NodeBuilder) -> None:
    stray, home = s.some(2)
    drawing = Use(s.rng.choice((6, 86, 160, 400)) + 60, s.rng.choice((0, 0.25)), kind="graphics")
    s.expect(stray, [s.run({stray: drawing, home: s.work()}, {"CUDA_VISIBLE_DEVICES": home}, "python rollout.py")])


def slurm_escape(s: NodeBuilder) -> None:
    given, taken = s.some(2)
    env, cgroup = s.slurm([given])
    if s.rng.random() < 0.5:
        theirs, their_cgroup = s.slurm([taken])
        s.run({taken: s.work(0.5)}, theirs, user=s.other, cgroup=their_cgroup)
    s.expect(taken, [s.run({taken: s.work(0.5)}, env, cgroup=cgroup)], UNASSIGNED)


def slurm_job_that_takes_one_more(s: NodeBuilder) -> None:
    given, taken = s.some(2)
    env, cgroup = s.slurm([given])
    s.expect(taken, [s.run({given: s.work(), taken: s.work()}, env, cgroup=cgroup)], UNASSIGNED)


def slurm_job_with_a_context_outside(s: NodeBuilder) -> None:
    given, taken = s.some(2)
    env, cgroup = s.slurm([given])
    s.expect(taken, [s.run({given: s.work(), taken: s.bare()}, env, cgroup=cgroup)])


def slurm_ranks_that_escape(s: NodeBuilder) -> None:
    env, cgroup = s.slurm([2, 3])
    for gpu, pid in enumerate(s.ranks([{0: s.work()}, {1: s.work()}], "srun", env, cgroup=cgroup)):
        s.expect(gpu, [pid], UNASSIGNED)


def container_escape(s: NodeBuilder) -> None:
    taken, *given = s.some(s.rng.choice((2, 3)))
    env = {"NVIDIA_VISIBLE_DEVICES": s.rng.choice((listed(given), listed(s.uuids[gpu] for gpu in given)))}
    s.expect(taken, [s.run({taken: s.work()}, env, user=0, cgroup=s.container())], UNASSIGNED)


def override_onto_another_user(s: NodeBuilder) -> None:
    given, taken = s.some(2)
    spellings = (given, f" {given}", f"{given},", f"0{given}", f"{given},-1,{taken}", s.uuids[given][:12], "", "-1")
    s.neighbour(taken)
    s.expect(taken, [s.run({taken: s.work()}, {"CUDA_VISIBLE_DEVICES": s.rng.choice(spellings)})], UNASSIGNED)


def memory_with_no_process(s: NodeBuilder) -> None:
    ghost, home = s.some(2)
    s.seconds = 220
    s.run({s.rng.choice((ghost, home)): s.work(0.5)})
    s.unowned[ghost] = s.rng.randint(2500, s.model)
    s.expect(ghost, [], ["orphan_memory"], between=[0, 200])


def holders(s: NodeBuilder) -> None:
    s.seconds, s.stretch = 130, 20
    (gpu,) = s.some(1)
    held = {gpu: Use(s.model // 3)}
    idle = [
        s.run(held, cpu_rate=s.rng.uniform(0.0003, 0.0018)),
        s.run(held, cpu_rate=0, state="T"),
        s.run(held, cpu_rate=s.rng.uniform(0.0003, 0.0018), parent=1),
    ]
    s.run(held, {}, "python serve.py", cpu_rate=s.rng.uniform(0.004, 0.05))
    s.expect(gpu, idle, ["idle_holder"], between=[6, 129], at_most=3)
