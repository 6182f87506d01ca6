"""Nodes on which nothing may be reported. Each public function composes one kind of case."""

from benchmarks.composed.builder import SPAWNED, Card, NodeBuilder, Use, listed


def one_rank_a_gpu(s: NodeBuilder) -> None:
    s.ranks([{gpu: s.work(since=s.rng.randint(0, 40))} for gpu in range(s.count)])


def ranks_in_another_order(s: NodeBuilder) -> None:
    s.ranks([{gpu: s.work()} for gpu in s.some(3)])


def several_ranks_a_gpu(s: NodeBuilder) -> None:
    s.ranks([{rank // 2: s.work(0.1, duty=0.2, quiet=(0, 45 * (rank % 2)))} for rank in range(8)])


def several_gpus_a_rank(s: NodeBuilder) -> None:
    second = Use(s.rng.randint(3000, s.model), 0.3, quiet=(0, 45))
    s.ranks([{gpu: s.work(), gpu + 1: second} for gpu in (0, 2)])


def one_visible_gpu_a_rank(s: NodeBuilder) -> None:
    parent = s.pid()
    for rank, gpu in enumerate(s.some(4)):
        s.run({gpu: s.work()}, {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 4, "CUDA_VISIBLE_DEVICES": gpu}, parent=parent)
        s.neighbour(gpu)


def ranks_with_empty_entries(s: NodeBuilder) -> None:
    s.ranks([dict.fromkeys(range(4), Use(0)) | {gpu: s.work()} for gpu in range(4)])


def ranks_with_peer_contexts(s: NodeBuilder) -> None:
    s.ranks([dict.fromkeys(range(3), s.bare()) | {gpu: s.work()} for gpu in range(3)])


def ranks_that_share_a_small_model(s: NodeBuilder) -> None:
    scorers = [Use(min(s.context + 400, 2200), 0.4, quiet=(0, 45 * (rank == 2))) for rank in range(3)]
    s.ranks([{0: scorer, 1 + rank: s.work()} for rank, scorer in enumerate(scorers)])


def ranks_that_wait_for_the_first(s: NodeBuilder) -> None:
    s.ranks([{0: s.work()}] + [{gpu: s.bare()} for gpu in range(1, 4)])


def data_parallel(s: NodeBuilder) -> None:
    s.run({gpu: s.work(0.08, duty=0.8) for gpu in range(4)} | {0: s.work()})


def data_parallel_on_shared_gpus(s: NodeBuilder) -> None:
    s.run({gpu: s.work(0.08, duty=0.3, quiet=(0, 45 * (gpu == 2))) for gpu in range(4)} | {0: s.work()})
    for gpu in range(4):
        s.neighbour(gpu)


def model_with_a_small_head(s: NodeBuilder) -> None:
    *body, head = s.some(4)
    small = Use(s.context + s.rng.randint(100, 1300), 0.25, unsampled=True)
    s.run({gpu: s.work(duty=0.5) for gpu in body} | {head: small}, command="python generate.py")


def model_with_a_small_head_on_a_shared_gpu(s: NodeBuilder) -> None:
    s.neighbour(3)
    s.run({gpu: s.work(duty=0.5) for gpu in range(3)} | {3: Use(s.rng.randint(1500, 2500), 0.3, quiet=(0, 45))})


def model_with_a_head_that_seldom_shows(s: NodeBuilder) -> None:
    s.run({gpu: s.work(duty=0.5) for gpu in range(3)} | {3: Use(s.rng.randint(1200, 2200), 0.2, quiet=(0, 45))})


def model_that_spills_over(s: NodeBuilder) -> None:
    s.neighbour(1)
    s.run({0: Use(s.cards[0].mib * 9 // 10, 0.6), 1: Use(s.rng.randint(1200, 2200), 0.2, quiet=(0, 45))})


def model_loaded_gpu_by_gpu(s: NodeBuilder) -> None:
    s.run({gpu: s.work(since=10, ramp=30 + 40 * gpu, quiet=(0, 10 + 40 * gpu), blip=True) for gpu in range(3)})


def small_part_that_goes_unsampled(s: NodeBuilder) -> None:
    part, home = s.some(2)
    s.neighbour(part)
    s.run({home: s.work(), part: Use(s.context + 300, 0.5, quiet=(60, 105))})


def second_model(s: NodeBuilder) -> None:
    spare, home = s.some(2)
    s.run({spare: Use(max(s.model // 3, 4000)), home: s.work()}, command="python distill.py")


def framework_that_claims_every_gpu(s: NodeBuilder) -> None:
    s.run({gpu: Use(s.cards[0].mib * 3 // 4, 0.9 * (gpu == 0)) for gpu in range(s.count)})


def start_up_probe(s: NodeBuilder) -> None:
    probe = s.bare(since=10, until=10 + s.rng.choice((4, 6, 10)))
    s.run(dict.fromkeys(range(s.count), probe) | {s.some(1)[0]: s.work()})


def own_override(s: NodeBuilder) -> None:
    given, taken = s.some(2)
    s.run({taken: s.work()}, {"CUDA_VISIBLE_DEVICES": given})
    if s.rng.random() < 0.5:
        s.run({taken: s.work(0.3)})


def override_beside_an_idle_user(s: NodeBuilder) -> None:
    given, taken = s.some(2)
    s.run({taken: s.work()}, {"CUDA_VISIBLE_DEVICES": given})
    s.run({taken: s.bare()}, {}, "python -m ipykernel_launcher", user=s.other)


def odd_spellings(s: NodeBuilder) -> None:
    first, gpu = s.some(2)
    spellings = [f"{first}, {gpu}", f"+{gpu}", f"{gpu}abc", f"{gpu};{first}", f"0{gpu}", f"{gpu},-1", f"{gpu},99"]
    spellings += [s.uuids[gpu][:12], "GPU-" + s.uuids[gpu][4:].upper(), listed((s.uuids[first], s.uuids[gpu]))]
    s.neighbour(gpu)
    s.run({gpu: s.work()}, {"CUDA_VISIBLE_DEVICES": s.rng.choice(spellings)})


def flag_within_the_visible_gpus(s: NodeBuilder) -> None:
    first, gpu = s.some(2)
    s.neighbour(gpu)
    flag = s.rng.choice(("--gpu 1", "--device cuda:1", "--gpus 1"))
    s.run({gpu: s.work()}, {"CUDA_VISIBLE_DEVICES": f"{first},{gpu}"}, f"python fit.py {flag}")


def flag_that_counts(s: NodeBuilder) -> None:
    s.neighbour(0)
    s.run({gpu: s.work() for gpu in range(3)}, {}, "python fit.py --gpus 3")


def fastest_card_first(s: NodeBuilder) -> None:
    slow, fast = Card("Quadro P620", "6.1", 2048), s.cards[0]
    s.cards = [slow, *[fast] * (s.count - 1)]
    gpu = s.rng.randrange(1, s.count)
    s.neighbour(gpu)
    by_bus = {"CUDA_VISIBLE_DEVICES": gpu, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    s.run({gpu: s.work()}, s.rng.choice(({"CUDA_VISIBLE_DEVICES": gpu - 1}, by_bus)))


def slurm_jobs(s: NodeBuilder) -> None:
    gpus, constrained = s.some(4), s.rng.random() < 0.5
    for own, user in ((sorted(gpus[:2]), s.user), (sorted(gpus[2:]), s.other)):
        env, cgroup = s.slurm(own, constrained)
        s.ranks([{gpu: s.work()} for gpu in own], s.rng.choice(("srun", "torchrun")), env, user=user, cgroup=cgroup)


def slurm_that_counts_by_minor(s: NodeBuilder) -> None:
    s.rng.shuffle(s.minors)
    for gpu, user in zip(s.some(2), (s.user, s.other), strict=True):
        env, cgroup = s.slurm([s.minors[gpu]], constrained=True)
        s.run({gpu: s.work()}, env, user=user, cgroup=cgroup)


def slurm_shards(s: NodeBuilder) -> None:
    (gpu,) = s.some(1)
    for user in (s.user, s.other):
        env, cgroup = s.slurm([gpu], constrained=True)
        env = {name: value for name, value in env.items() if not name.endswith("_GPUS")}
        s.run({gpu: s.work(0.4)}, env | {"SLURM_SHARDS_ON_NODE": 1}, user=user, cgroup=cgroup)


def containers(s: NodeBuilder) -> None:
    gpus = sorted(s.some(2))
    names = (listed(gpus), listed(s.uuids[gpu] for gpu in gpus), "void", "/var/run/nvidia-container-devices")
    s.neighbour(gpus[1])
    env = {"NVIDIA_VISIBLE_DEVICES": s.rng.choice(names), "CUDA_VISIBLE_DEVICES": 1}
    s.run({gpus[1]: s.work()}, env, user=0, cgroup=s.container())


def container_with_the_images_default(s: NodeBuilder) -> None:
    (gpu,) = s.some(1)
    s.neighbour(gpu)
    cgroup = s.container()
    number = gpu if "docker" in cgroup else 0  # Docker would have overwritten `all`, had it given only some
    s.run({gpu: s.work()}, {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": number}, user=0, cgroup=cgroup)


def ray_workers(s: NodeBuilder) -> None:
    raylet, env = s.pid(), s.rng.choice((None, {}, {"CUDA_VISIBLE_DEVICES": 0}))
    for gpu in s.some(3):
        s.neighbour(gpu)
        s.run({gpu: s.work()}, env, "ray::Trainer.step", parent=raylet)


def mps(s: NodeBuilder) -> None:
    (gpu,) = s.some(1)
    server = dict.fromkeys(range(s.count), Use(30)) | {gpu: Use(30, 0.9)}
    s.run(server, {}, "nvidia-cuda-mps-server", user=0)
    for user in (s.user, s.other):
        s.run({gpu: s.work(0.4, unsampled=True, kind="mps")}, {"CUDA_VISIBLE_DEVICES": 0}, user=user)


def mig(s: NodeBuilder) -> None:
    (gpu,) = s.some(1)
    for user in (s.user, s.other):
        name = s.rng.choice((f"MIG-{s.uuids[gpu]}/{user}/0", f"MIG-{s.uuids[gpu - 1][4:-1]}{user}"))
        s.run({gpu: s.work(0.3)}, {"CUDA_VISIBLE_DEVICES": name}, user=user)


def desktop_and_daemons(s: NodeBuilder) -> None:
    screen = dict.fromkeys(range(s.count), Use(4, kind="graphics")) | {0: Use(620, 0.2, kind="graphics")}
    s.run(screen, {}, "/usr/lib/xorg/Xorg vt1", user=0, parent=1)
    s.run({0: Use(140, 0.07, kind="graphics")}, {}, "/usr/bin/gnome-shell")
    s.run(dict.fromkeys(range(s.count), s.bare()) | {1: s.bare(duty=0.2)}, {}, "/usr/bin/nv-hostengine -n", user=0)
    s.run({2: s.work()})


def small_jobs(s: NodeBuilder) -> None:
    shell = s.pid()
    s.run({0: s.bare(duty=0.3)}, {}, "python mnist.py", parent=shell)
    s.run({0: s.bare()}, {}, "python -m ipykernel_launcher", user=s.other)
    s.run({s.rng.choice((0, 3)): s.work()}, parent=shell)


def notebooks_of_one_server(s: NodeBuilder) -> None:
    server = s.pid()
    for use in (s.work(), s.bare(), s.bare()):
        s.run({0: use}, {}, "python -m ipykernel_launcher", parent=server)


def actors_that_work_beside_their_learner(s: NodeBuilder) -> None:
    learner = s.run({1: s.work(0.5)})
    for quiet in (0, 45, 45):
        s.run({1: Use(s.context + 60, 0.4, quiet=(0, quiet))}, {}, SPAWNED, parent=learner)


def server_that_seldom_answers(s: NodeBuilder) -> None:
    s.seconds, s.stretch = 130, 20
    s.run({1: Use(s.model)}, {}, "python serve.py", cpu_rate=s.rng.uniform(0.004, 0.02))
