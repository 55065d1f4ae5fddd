"""The dashboard from end to end, and who may open it."""

import http.client
import os
import re
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

from browser import HELD, photograph, press, search
from playwright.sync_api import expect


def test_empty_states_give_the_next_step_and_a_lost_daemon_shows(bare, page):
    page.goto(bare.tow("dashboard"))
    expect(page.locator("#gpus")).to_contain_text("tow init")
    expect(page.locator("#allocations")).to_contain_text("tow launch")
    expect(page.locator("#jobs")).to_contain_text("tow jobs launch")
    photograph(page, "empty")
    expect(page.locator("#offline")).to_be_hidden()
    bare.tow("api stop")
    expect(page.locator("#offline")).to_be_visible()


def test_work_is_shown_followed_and_ended(w, page):
    w.tow("launch -y -c dev -n tests --gpus H100:2 --time 4h -i 30", "echo 41 passed")
    w.tow("launch -y -c pretrain -n warm-up --gpus H100:4 --num-nodes 2 --time 2d true")
    html = "<img src=x onerror=alert(1)><b>é</b>"
    until_told = f"until [ -e {w.home}/go ]; do sleep 0.1; done"
    bar = r"\r" * 50_000
    script = f"echo '{html}'; {until_told}; printf '1%%{bar}\\033[31m99%%\\033(B\\n'; sleep 600"
    w.tow("exec dev -d -n finetune", script)
    w.tow("exec pretrain -d -n train --num-nodes 2 sleep 600")
    w.tow("jobs launch -y -n tokenize true")
    grid = "jobs launch -y -d -n lr-grid --gpus H100:1 --max-parallel 3 --sweep LR=1,2,3,4,5,6,7,8"
    w.tow(grid, "echo lr is $LR; [ $LR -lt 4 ] || sleep 600; [ $LR != 2 ]")
    page.goto(w.tow("dashboard"))
    expect(page.locator("#jobs")).to_contain_text("2 pending, 3 running, 2 succeeded, 1 failed")
    page.reload()
    expect(page.get_by_role("img", name="H100 on local: 3 of 16 free")).to_be_visible()
    expect(page.locator("#allocations")).to_contain_text(re.compile(r"3h 5\dm left"))
    expect(page.locator("#jobs")).to_contain_text("tokenize")
    photograph(page, "work")

    press(page, "Log of job 2 on dev")
    expect(page.locator("#panel pre")).to_contain_text(html)
    Path(w.home, "go").touch()
    expect(page.locator("#panel pre")).to_contain_text("99%")
    assert page.inner_text("#panel pre").splitlines() == [html, "99%"]
    expect(page.locator("#panel h3")).to_have_text(re.compile(r"^\(finetune, pid=\d+\)$"))
    assert page.locator("#panel pre :not(span)").count() == 0
    press(page, "Cancel job 2 on dev")
    photograph(page, "asking")
    press(page, "Yes, cancel")
    expect(page.locator("#panel-state")).to_have_text("cancelled")
    press(page, "Close")

    search(page, "lr=3")
    expect(page.locator("#jobs .name")).to_have_text(["lr-grid", "LR=3"])
    search(page, "")
    page.get_by_label("State").select_option("Failed")
    expect(page.locator("#jobs .name")).to_have_text(["lr-grid", "LR=2"])
    press(page, "Log of job 3")
    expect(page.locator("#panel pre")).to_contain_text("lr is 2")
    page.get_by_label("State").select_option("Any state")
    press(page, "Jobs of sweep 2-9")
    expect(page.locator(".member")).to_have_count(8)
    photograph(page, "sweep")
    page.keyboard.press("Escape")
    press(page, "Cancel sweep 2-9")
    press(page, "Yes, cancel")
    expect(page.locator("#jobs")).to_contain_text("2 succeeded, 5 cancelled, 1 failed")

    page.set_viewport_size({"width": 400, "height": 900})
    photograph(page, "narrow")
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    press(page, "Down dev")
    press(page, "Keep it")
    press(page, "Down pretrain")
    press(page, "Yes, down")
    expect(page.locator("#allocations h3")).to_have_text(["dev"])
    assert [name.split("-")[0] for name in w.squeue()] == ["dev"]


def test_ten_thousand_jobs_come_a_page_at_a_time(w, page):
    w.tow(f"{HELD} -n", "<i>first</i>", "true")
    w.tow(f"{HELD} -n many --num-jobs 10000 true")
    w.tow("jobs cancel -y many")
    page.goto(w.tow("dashboard"))
    expect(page.locator("#jobs .name")).to_have_text(["many", "<i>first</i>"])
    expect(page.locator("#jobs")).to_contain_text("10000 cancelled")
    press(page, "Jobs of sweep 2-10001")
    expect(page.locator(".member .id")).to_have_text([str(id) for id in range(2, 52)])
    press(page, "Next jobs of sweep 2-10001")
    expect(page.locator(".member .id")).to_have_text([str(id) for id in range(52, 102)])
    press(page, "Hide of sweep 2-10001")
    for typed, ids in [
        ("9000", ["2-10001", "9000"]),
        ("FIR", ["1"]),
        ("7-9", ["2-10001"]),
        ("nothing", []),
    ]:
        search(page, typed)
        expect(page.locator("#jobs .id")).to_have_text(ids)
    expect(page.locator("#jobs")).to_contain_text("No job matches")


def test_only_the_tokens_holder_on_this_computer_is_let_in(bare):
    url = urlsplit(bare.tow("dashboard --no-open").strip())

    def status(path, method="POST", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", url.port, timeout=60)
        connection.request(method, path, headers=headers)
        return connection.getresponse().status

    route, own = f"{url.path}v1/status", f"http://{url.netloc}"
    assert [status(route), status(route, Origin=own), status(url.path, "GET")] == [200] * 3
    assert status(url.path.rstrip("/"), "GET") == 307
    assert status(route, Host="localhost:1", Origin="http://localhost:1") == 200
    assert [status("/", "GET"), status("/v1/status"), status(f"/{'0' * 32}/v1/status")] == [403] * 3
    for host in ["evil.example", f"localhost.evil.example:{url.port}", ""]:
        assert status(route, Host=host) == 403
    for origin in ["http://evil.example", "null", "http://127.0.0.1:1"]:
        assert status(route, Origin=origin) == 403
    assert [status(f"{url.path}v1/{name}") for name in ["launch", "exec", "parse"]] == [404] * 3
    assert f"0100007F:{url.port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
    if os.geteuid() == 0:
        assert subprocess.run(["curl", "-sf", url.geturl()], user=65534, cwd="/").returncode != 0

    assert bare.tow("dashboard").strip() == url.geturl()
    bare.tow("dashboard --stop")

    def closed():
        with socket.socket() as knock:
            return knock.connect_ex(("127.0.0.1", url.port)) != 0

    bare.eventually(closed)
    assert bare.tow(f"dashboard --port {url.port}").startswith(own)
    assert status(route) == 403
