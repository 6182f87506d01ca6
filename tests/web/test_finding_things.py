"""The ways to a free GPU, to one's own jobs, and to whatever has a name."""

import time

from playwright.sync_api import expect

from gpuwatch.demo.cards import H100, L40S
from gpuwatch.demo.healthy import working
from gpuwatch.demo.node import SimulatedNode
from gpuwatch.demo.runs import Run
from tests.support.browser import visit
from tests.web.helpers import push

TIMES = "\N{MULTIPLICATION SIGN}"
L4 = L40S._replace(name="NVIDIA L4")


def job(user, name, gpus, number, ended_ago=None):
    now = time.time()
    run = Run(
        user,
        name,
        "python train.py",
        tuple(gpus),
        tuple((working(gpu, 2**32, 80),) for gpu in gpus),
        now - 3600,
        number,
    )
    return lambda at: run if ended_ago is None or at < now - ended_ago else None


def test_a_chip_leads_to_the_free_cards_of_exactly_its_model_and_no_filter_hides(page, hub):
    for name, card, busy in [
        ("l4-free", L4, 6),
        ("l4-busy", L4, 8),
        ("l40s", L40S, 1),
        ("hbm3", H100, 5),
        ("hbm2e", H100._replace(name="NVIDIA H100 80GB HBM2e"), 4),
    ]:
        push(hub, SimulatedNode(name, card, "slurm", [job(1, "train", range(busy), busy)]), [0])
    chips, nodes = page.locator(".free-models a"), page.locator(".node-name strong")
    visit(page, hub.url)
    free = {"NVIDIA H100 80GB HBM2e": 4, "NVIDIA H100 80GB HBM3": 3, "L4": 2, "L40S": 7}
    all_chips = [f"{count} {TIMES} {model}" for model, count in free.items()]
    expect(chips).to_have_text(all_chips)
    chips.nth(2).click()
    expect(nodes).to_have_text(["l4-free"])
    expect(chips).to_have_text(all_chips)

    push(hub, SimulatedNode("l4-free", L4, "slurm", [job(1, "train", range(8), 9)]), [0])
    expect(page.get_by_text("No L4 is free")).to_be_visible()
    page.get_by_role("link", name=f"0 {TIMES} L4").click()
    expect(nodes).to_have_count(5)

    visit(page, f"{hub.url}/?model=L40S", reload=False)
    expect(nodes).to_have_text(["l40s"])
    page.get_by_role("button", name="Remove the filter Model L40S").click()
    expect(nodes).to_have_count(5)
