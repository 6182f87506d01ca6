"""The ways to a free GPU, to one's own jobs, and to whatever has a name."""

import time

from playwright.sync_api import expect

from gpuwatch.demo.cards import H100, L40S
from gpuwatch.demo.healthy import working
from gpuwatch.demo.node import SimulatedNode
from gpuwatch.demo.runs import SimulatedRun
from tests.support.browser import tab, visit
from tests.support.daemons import Daemon
from tests.web.helpers import is_wider_than_its_window, push, serious_axe_findings, words_split_across_lines

TIMES = "\N{MULTIPLICATION SIGN}"
L4 = L40S._replace(name="NVIDIA L4")
BEHIND_A_PROXY = """
[server]
trusted_proxies = ["127.0.0.1"]
user_header = "X-Forwarded-User"
proxy_secret = "secret-that-the-proxy-shares"
"""
AS_USER1 = {"X-Forwarded-User": "user1", "X-Gpuwatch-Proxy-Secret": "secret-that-the-proxy-shares"}


def job(user, name, gpus, number, ended_ago=None):
    now = time.time()
    run = SimulatedRun(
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


def test_search_lists_ranks_and_opens_by_keyboard(page, hub):
    for place in range(2):
        sweep = [job(13, "sweep", [gpu], 5000 + 8 * place + gpu) for gpu in range(8)]
        push(hub, SimulatedNode(f"gpu-{place}", H100, "slurm", sweep), [120, 60, 0], interval=60)
    pods = SimulatedNode("k8s", L4, "kubernetes", [job(1, "sweep", [0], 1), job(1, "tune", [1], 2, ended_ago=300)])
    push(hub, pods, range(600, -1, -60), interval=60)
    (ended,) = hub.json("/api/v1/ended-jobs?user=user1")["jobs"]
    results = page.get_by_role("list", name="Search results").get_by_role("link")
    box = page.get_by_role("searchbox")

    visit(page, f"{hub.url}/usage")
    page.keyboard.press("/")
    page.keyboard.type("sweep")
    page.keyboard.press("Enter")
    expect(results.first).to_be_focused()
    expect(page.get_by_role("heading", name="17 results")).to_be_visible()
    page.get_by_role("button", name="Show 9 more").click()
    expect(results).to_have_count(17)
    assert len(set(results.all_inner_texts())) == 17
    page.keyboard.press("Escape")
    page.keyboard.press("End")
    page.keyboard.type(" gpu-1")
    page.keyboard.press("ArrowDown")
    expect(results.first).to_be_focused()
    page.keyboard.press("ArrowDown")
    expect(results.nth(1).locator("> *")).to_have_text(["sweep", "Slurm job 5009", "user13", "gpu-1", "Running"])
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{hub.url}/jobs/5009")

    box.fill("user1")
    box.press("Enter")
    expect(page).to_have_url(f"{hub.url}/users/user1")

    page.set_viewport_size({"width": 390, "height": 800})
    box.fill(ended["job"]["pod"])
    expect(results).to_have_count(1)
    for text in (ended["job"]["id"], "user1", "k8s", "Ended"):
        expect(results.get_by_text(text)).to_be_visible()
    assert not is_wider_than_its_window(page)
    assert serious_axe_findings(page) == []

    visit(page, f"{hub.url}/nodes?q=nothing-has-this", reload=False)
    expect(box).to_have_value("nothing-has-this")
    expect(page.get_by_role("heading", name="0 results")).to_be_visible()


def test_a_researcher_starts_from_their_own_page(page, demo):
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, f"{demo.url}/explain")
    page.get_by_role("button", name="I am…").click()
    page.get_by_label("User name on the cluster").fill("user2")
    page.keyboard.press("Enter")
    expect(page).to_have_url(f"{demo.url}/me")
    expect(page.locator(".problem", has_text="Puts you at risk")).to_contain_text("CUDA_VISIBLE_DEVICES")
    expect(page.locator(".problem", has_text="Stalled job")).to_have_count(0)
    expect(page.get_by_role("group", name="Running jobs")).to_contain_text("lab-01")
    expect(page.locator(".stats")).to_contain_text("Held in 7 days")

    page.get_by_role("button", name="Change user").click()
    page.get_by_label("User name on the cluster").fill("user6")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Usage", exact=True).click()
    page.get_by_role("link", name="My jobs").click()
    ended = page.get_by_role("group", name="Ended jobs")
    expect(ended).to_be_visible()
    assert ended.evaluate("table => table.scrollWidth <= table.clientWidth")
    assert not is_wider_than_its_window(page)
    assert words_split_across_lines(page) == []
    assert serious_axe_findings(page) == []
    ended.get_by_role("link", name="Failed: ").first.click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("ran out of memory")


def test_a_user_whom_a_proxy_names_has_their_page_at_once(browser, tmp_path):
    with (
        Daemon("hub", tmp_path, config=BEHIND_A_PROXY) as hub,
        tab(browser, extra_http_headers=AS_USER1) as page,
    ):
        slots = [
            job(1, "long", [0], 7),
            job(1, "short", [1], 8, ended_ago=300),
            job(13, "other", [2], 9, ended_ago=300),
        ]
        push(hub, SimulatedNode("gpu-1", H100, "slurm", slots), range(600, -1, -60), interval=60)
        visit(page, f"{hub.url}/health")
        page.get_by_role("link", name="My jobs").click()
        expect(page.get_by_role("group", name="Running jobs").locator("strong")).to_have_text(["long"])
        expect(page.get_by_role("group", name="Ended jobs").locator("strong")).to_have_text(["short"])
        expect(page.get_by_text("No known problem concerns your jobs")).to_be_visible()
        expect(page.get_by_role("button", name="Change user")).to_have_count(0)
