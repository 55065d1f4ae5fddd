"""The log panel, and a daemon that is busy, hung or gone. These tests share one allocation."""

import json
import os
import re
import signal
from urllib.request import urlopen

import pytest
from browser import button, photograph, press
from playwright.sync_api import expect

BAR = "#" * 100


@pytest.fixture(scope="module")
def w(shared):
    shared.tow("launch -y -c dev --num-nodes 2")
    return shared


def start(w, script, flags=""):
    """Gives the job's id. In the script, `await NAME` waits for that file in the user's home."""
    waiting = f"await() {{ until [ -e {w.home}/$1 ]; do sleep 0.1; done; }}; "
    w.tow(f"exec dev -d {flags}", waiting + script)
    return w.json("queue dev")["dev"][0]["job_id"]


def open_log(w, page, job):
    page.goto(w.tow("dashboard"))
    press(page, f"Log of job {job} on dev")
    return page.locator("#panel pre")


def test_progress_bars_leave_room_for_each_nodes_output(w, page):
    redraw = f"for n in $(seq 3500); do printf '\\r%s {BAR}' $n; done; echo"
    fail = r"printf 'Traceback\n\033[31mValueError\033[0m: <b>nan</b>\n'; exit 1"
    worker = f"touch {w.home}/drawn; exit"
    script = f"echo loaded; {redraw}; [ $SKYPILOT_NODE_RANK = 0 ] || {{ {worker}; }}; await drawn; "
    job = start(w, script + fail, "--num-nodes 2")
    logs = open_log(w, page, job)
    expect(page.locator("#panel-state")).to_have_text("failed: exit code 1 on rank 0")
    expect(page.locator(f"[data-key='job {job} on dev']")).to_contain_text("exit code 1 on rank 0")
    head, worker = (page.get_by_label(re.compile(f"rank={rank}")) for rank in [0, 1])
    assert head.inner_text() == f"loaded\n3500 {BAR}\nTraceback\nValueError: <b>nan</b>\n"
    assert worker.inner_text() == f"loaded\n3500 {BAR}\n"
    expect(head.get_by_text("ValueError", exact=True)).to_have_css("color", "rgb(194, 47, 56)")
    expect(page.get_by_text("Earlier output is left out").first).to_be_hidden()
    photograph(page, "bars")
    page.get_by_role("spinbutton", name="Rank").fill("1")
    page.keyboard.press("Enter")
    expect(logs).to_have_text([f"loaded\n3500 {BAR}\n"])

    tail = w.tow(f"logs dev {job} --rank 0 --tail 5", code=100)
    assert tail.split()[:4] == ["loaded", "3500", BAR, "Traceback"]
    assert w.tow(f"logs dev {job} --rank 0 --tail 0", code=100).count(BAR) == 3500


def test_live_bars_are_redrawn_in_place(w, page):
    job = start(w, "for n in 1 2 3; do printf '\\rstep %s' $n; await $n; done", "--num-nodes 2")
    logs = open_log(w, page, job)
    for step in "123":
        expect(logs).to_have_text([f"step {step}"] * 2)
        (w.home / step).touch()
    expect(page.locator("#panel-state")).to_have_text("succeeded")


def test_a_log_takes_focus_outlasts_a_reload_and_stands_still_for_its_reader(w, page):
    job = start(w, "seq 1500; await more; seq 1501 6000")
    log = open_log(w, page, job)
    expect(log).to_contain_text("1500")
    expect(log).to_be_focused()
    page.reload()
    expect(log).to_contain_text("1500")
    expect(page.get_by_text("Earlier output is left out")).to_be_visible()
    log.evaluate("log => log.scrollTop = 900")
    before = log.inner_text()
    (w.home / "more").touch()
    expect(page.locator("#panel-state")).to_have_text("succeeded")
    assert (log.evaluate("log => log.scrollTop"), log.inner_text()) == (900, before)
    press(page, "Follow this log again")
    expect(log.get_by_text("6000")).to_be_in_viewport()
    lines = [int(line) for line in log.inner_text().split()]
    assert lines == list(range(lines[0], 6001))

    page.keyboard.press("Escape")
    expect(button(page, f"Log of job {job} on dev")).to_be_focused()
    press(page, f"Log of job {job} on dev")
    page.keyboard.press("Escape")
    expect(button(page, f"Log of job {job} on dev")).to_be_focused()


def test_exact_colours_can_be_read_on_a_light_and_a_dark_panel(w, page):
    log = open_log(w, page, start(w, r"printf '\033[38;5;231mwhite\033[38;2;0;0;0mblack\n'"))
    for scheme, word, lightness in [("light", "white", "0.55"), ("dark", "black", "0.68")]:
        page.emulate_media(color_scheme=scheme)
        shown = re.compile(rf"oklch\({lightness} ")
        expect(log.get_by_text(word, exact=True)).to_have_css("color", shown)


def test_seven_tabs_follow_logs_and_can_still_cancel(w, page):
    job = start(w, "echo begun; sleep 600")
    page.set_viewport_size({"width": 800, "height": 600})
    expect(open_log(w, page, job)).to_contain_text("begun")
    # Tabs that one opens share its process, and so start much sooner.
    for _ in range(6):
        with page.expect_popup() as opened:
            page.evaluate("void open(location.href)")
        tab = opened.value
        expect(tab.locator("#panel pre")).to_contain_text("begun")
    press(tab, f"Cancel job {job} on dev")
    press(tab, "Keep it")
    expect(button(tab, f"Cancel job {job} on dev")).to_be_focused()
    press(tab, f"Cancel job {job} on dev")
    press(tab, "Yes, cancel")
    expect(page.locator("#panel-state")).to_have_text("cancelled")
    expect(button(tab, f"Cancel job {job} on dev")).to_be_hidden()
    expect(tab.locator(f"[data-key='job {job} on dev'] :focus")).to_have_count(1)


def test_a_hung_daemon_shows_and_acts_on_no_late_cancel(w, page):
    job = start(w, "echo begun; await awake; echo alive; sleep 600")
    page.clock.install()
    log = open_log(w, page, job)
    expect(log).to_contain_text("begun")
    press(page, f"Cancel job {job} on dev")
    daemon = w.json("api info")["pid"]
    os.kill(daemon, signal.SIGSTOP)
    try:
        with page.expect_request("**/v1/cancel") as asked:
            press(page, "Yes, cancel")
        expect(page.locator("#message")).to_contain_text("got no answer")
        expect(page.locator("#offline")).to_be_in_viewport()
        expect(page.locator("#allocations")).to_have_attribute("data-stale", re.compile("As of"))
        expect(page.locator("#panel-state")).to_contain_text("not following")
        photograph(page, "hung")
    finally:
        os.kill(daemon, signal.SIGCONT)
    # As if the browser had kept the connection open.
    assert page.request.fetch(asked.value).status == 412
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator("[data-stale]")).to_have_count(0)
    (w.home / "awake").touch()
    expect(log).to_contain_text("alive")
    assert w.json("queue dev")["dev"][0]["status"] == "RUNNING"
    page.clock.fast_forward(30_000)
    expect(page.locator("#message")).to_be_empty()


def test_no_log_goes_on_after_the_dashboard_is_closed(w, page):
    job = start(w, "echo begun; await closed; echo later")
    log = open_log(w, page, job)
    expect(log).to_contain_text("begun")
    request = json.dumps({"name": "dev", "job_id": job, "follow": True}).encode()
    with urlopen(w.tow("dashboard").strip() + "v1/logs", request, timeout=60) as stream:
        assert "log" in json.loads(stream.readline())
        w.tow("dashboard --stop")
        (w.home / "closed").touch()
        assert stream.read() == b""
    w.tow(f"wait dev {job}")
    expect(page.locator("#panel-state")).to_contain_text("not following")
    expect(log).not_to_contain_text("later")


def test_a_stopped_daemon_shows_however_far_the_page_is_scrolled(w, page):
    page.set_viewport_size({"width": 800, "height": 300})
    page.goto(w.tow("dashboard"))
    expect(page.locator("#allocations h3")).to_have_text("dev")
    page.get_by_text("No managed jobs yet").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 0
    w.tow("api stop")
    expect(page.locator("#offline")).to_be_in_viewport(ratio=1)
    expect(page.locator("#allocations article")).to_have_css("opacity", "0.5")
    press(page, "Down dev")
    press(page, "Yes, down")
    expect(page.locator("#message")).to_contain_text("Down dev was not sent")
    press(page, "Dismiss the message")
    expect(page.locator("#message")).to_be_empty()
