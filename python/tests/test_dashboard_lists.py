"""Filters, outcomes, pools, results and plots on the page. These tests share one sandbox."""

import os
import re
import signal

import pytest
from browser import HELD, button, photograph, press, search
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def w(shared):
    """Jobs 1 and 2 have failed, 3 to 5 have results, and 6 runs on."""
    shared.shorten_minutes()
    result = """echo '{"loss": '$((LR * 7 % 11))', "seed": 12345678901234567891}' >out.json"""
    script = f"case $LR$OPT in 1adam|1sgd) exit 3;; 100sgd) sleep 600;; esac; {result}"
    shared.tow(
        "jobs launch -y -d -n grid --cpus 1 --sweep LR=1,10,100 --sweep OPT=adam,sgd", script
    )
    shared.tow("jobs wait 1-5", code=100)
    return shared


@pytest.fixture
def page(w, page):
    page.goto(w.tow("dashboard"))
    return page


def test_a_filter_does_not_make_a_live_sweep_look_finished(page):
    page.get_by_label("State").select_option("Failed")
    sweep = page.locator("[data-key='sweep 1-6']")
    expect(sweep).to_contain_text("The filter matches 2 of 6")
    expect(sweep).to_contain_text("1 running, 3 succeeded, 2 failed")
    expect(sweep.locator(".badge")).to_have_text("running")
    expect(button(page, "Cancel sweep 1-6")).to_be_visible()
    search(page, "OPT=sgd")
    expect(page.locator(".member")).to_contain_text(["exit code 3"])
    expect(button(page, "Cancel sweep 1-6")).to_be_visible()


def test_parameters_match_whole_and_in_any_order_and_a_reload_keeps_the_view(page):
    press(page, "Jobs of sweep 1-6")
    for typed, ids in [
        ("LR=1", "12"),
        ("LR=10 OPT=sgd", "4"),
        ("opt= gri", "123456"),
        ("OPT=sgd  LR=10", "4"),
        ("R=1", ""),
        ("OPT=adam", "135"),
    ]:
        search(page, typed)
        expect(page.locator(".member .id")).to_have_text(list(ids))
    page.get_by_label("State").select_option("Succeeded")
    page.reload()
    expect(page.locator(".member .id")).to_have_text(["3", "5"])
    expect(page.get_by_role("searchbox")).to_have_value("OPT=adam")


@pytest.mark.parametrize("width", [380, 800])
def test_every_button_fits_a_narrow_window(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    press(page, "Jobs of sweep 1-6")
    expect(button(page, "Cancel job 6")).to_be_visible()
    photograph(page, f"width-{width}")
    edges = "all => all.map(own => own.getBoundingClientRect().right)"
    assert max(page.locator("#jobs button").evaluate_all(edges)) < width
    assert page.locator("#jobs article").evaluate("own => own.scrollWidth == own.clientWidth")


def test_a_sweeps_results_are_a_table_that_sorts(page):
    press(page, "Results of sweep 1-6")
    page.get_by_label("File").fill("out.json")
    page.keyboard.press("Enter")
    expect(page.locator("#panel th")).to_have_text(["Id", "LR", "OPT", "State", "loss", "seed"])
    ids = page.locator("#panel tbody td:first-child")
    press(page, "loss")
    expect(ids).to_have_text(list("345126"))
    press(page, "loss")
    page.reload()
    expect(ids).to_have_text(list("534126"))
    rows = page.locator("#panel tbody tr")
    expect(rows.first).to_contain_text("12345678901234567891")
    expect(rows.last).to_contain_text("there is no such file")
    photograph(page, "results")


def test_cancelling_a_pipelines_task_tells_of_the_later_ones(w, page):
    tasks = "\n---\n".join(f"name: {name}\nrun: 'true'" for name in ["fetch", "fit", "score"])
    (w.home / "project/steps.yaml").write_text(tasks)
    w.tow(f"{HELD} -n steps steps.yaml")
    job = w.json("jobs queue steps")[0]["job_id"]
    search(page, "steps")
    press(page, f"Cancel task 2 of job {job}")
    expect(page.locator("#confirm")).not_to_contain_text("later")
    press(page, "Keep it")
    press(page, f"Cancel task 0 of job {job}")
    expect(page.locator("#confirm")).to_contain_text("It is fetch. The 2 later tasks of its")
    press(page, "Yes, cancel")
    expect(page.locator("#message")).to_contain_text("later tasks")
    expect(page.locator("#jobs .badge")).to_have_text(["cancelled"] * 3)


def test_an_allocation_that_releases_itself_keeps_its_failed_job_and_frees_its_gpus(w, page):
    # The page's own look at the GPUs, every 30 s, never comes.
    page.add_init_script(
        "const later = setTimeout; setTimeout = (act, ms) => ms < 30000 ? later(act, ms) : 0"
    )
    page.reload()
    free = page.locator(".gpu", has_text="H100").locator(".count")
    expect(free).to_have_text("16 of 16")
    expect(page.locator("#allocations")).to_contain_text("You hold no nodes")
    script = f"until [ -e {w.home}/fail ]; do sleep 0.1; done; echo diverged; exit 7"
    w.tow("launch -y -d -c brief --gpus H100:4 -i 3 --down", script)
    expect(free).to_have_text("12 of 16")
    (w.home / "fail").touch()
    card = page.locator("[data-key='allocation brief']")
    expect(card).to_contain_text("It released its nodes: it was idle")
    expect(card).to_contain_text("exit code 7")
    expect(free).to_have_text("16 of 16")
    press(page, "Log of job 1 on brief")
    expect(page.locator("#panel pre")).to_contain_text("diverged")
    photograph(page, "released")
    press(page, "Dismiss brief")
    page.reload()
    expect(page.locator("#allocations")).to_contain_text("You hold no nodes")


def test_a_pool_shows_its_workers_and_is_taken_down(w, page):
    expect(page.get_by_role("heading", name="Pools")).to_be_hidden()
    (w.home / "project/pool.yaml").write_text("pool: {workers: 1}\nsetup: echo warmed up")
    w.tow("jobs pool apply -y -p evals pool.yaml")
    w.tow("jobs launch -y -d --pool evals -n nap sleep 600")
    job = w.json("jobs queue nap")[0]["job_id"]
    card = page.locator("[data-key='pool evals']")
    expect(card).to_contain_text("workers: 1 ready of 1")
    expect(card).to_contain_text(re.compile(f"1 running, 0 waiting.*job {job}"))
    press(page, "Log of worker 1 of evals")
    expect(page.locator("#panel pre")).to_contain_text("warmed up")
    press(page, "Plots of worker 1 of evals")
    expect(page.locator("figure h3")).to_have_text(["Busy CPUs", "Memory"])
    card.scroll_into_view_if_needed()
    photograph(page, "pool")
    press(page, "Down pool evals")
    press(page, "Yes, down")
    expect(card).to_be_hidden()
    expect(page.locator("section:focus h2")).to_have_text("Managed jobs")
    assert w.json("jobs pool status") == []


def test_plots_leave_out_what_could_not_be_read_and_outlast_a_failed_job(w, page):
    w.set_gpus("all", "N/A N/A N/A N/A")
    script = f"until [ -e {w.home}/end ]; do sleep 0.1; done; exit $((SKYPILOT_NODE_RANK * 9))"
    w.tow("jobs launch -y -d -n train --num-nodes 2 --gpus H100:1 --memory 64", script)
    job = w.json("jobs queue train")[0]["job_id"]
    press(page, f"Plots of job {job}")
    expect(page.locator(f"[data-key='job {job}'] .badge")).to_have_text("running")
    head, other = w.json("jobs queue train")[0]["node_names"]
    w.set_gpus(head, "80 80 80 80")
    use = page.locator("figure", has_text="GPU use")

    def shows(pattern):
        """Sooner than the plots refresh themselves."""
        press(page, f"Plots of job {job}")
        expect(page.locator("#panel-body")).not_to_contain_text("Reading…")
        return re.search(pattern, page.inner_text("#panel-body"))

    w.eventually(lambda: shows(f"mean 80%; some could not be read on .*{other}"))
    (w.home / "end").touch()
    expect(page.locator(f"[data-key='job {job}']")).to_contain_text("exit code 9 on rank 1")
    page.reload()
    expect(page.locator("figure h3")).to_have_text(["GPU use", "GPU memory", "Busy CPUs", "Memory"])
    expect(page.locator("figure").last).to_contain_text("of 64 GiB")
    expect(page.locator(".legend")).to_contain_text(f"{head}, last GPU use: 80%")
    expect(page.locator(".legend")).to_contain_text(f"{other}, last GPU use: unknown")
    read, unread = (path.get_attribute("d") for path in use.locator("path").all())
    assert (set(re.findall(r"[ V]([\d.]+)", read)), unread) == ({"20.0"}, "")
    photograph(page, "plots")
    page.set_viewport_size({"width": 380, "height": 900})
    photograph(page, "plots-phone")


def test_states_that_a_hung_controller_leaves_in_doubt_do_not_look_current(w, page):
    badge = page.locator("[data-key='sweep 1-6'] .badge")
    expect(badge).to_have_css("opacity", "1")
    page.set_viewport_size({"width": 800, "height": 400})
    controller = int((w.home / ".towline/local/run/slurmctld.pid").read_text())
    os.kill(controller, signal.SIGSTOP)
    try:
        expect(page.locator("#doubts")).to_contain_text("what was last known")
        badge.scroll_into_view_if_needed()
        expect(page.locator("#doubts")).to_be_in_viewport(ratio=1)
        expect(badge).to_have_css("opacity", "0.5")
        photograph(page, "doubts")
    finally:
        os.kill(controller, signal.SIGCONT)
    expect(page.locator("#doubts")).to_be_hidden()
    expect(badge).to_have_css("opacity", "1")
