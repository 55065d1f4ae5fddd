"""Steps on the dashboard's page. TOW_TEST_SCREENSHOTS names a directory for pictures."""

import os

from playwright.sync_api import expect

SCREENSHOTS = os.environ.get("TOW_TEST_SCREENSHOTS")
HELD = "jobs launch -y -d --config slurm.sbatch_options.hold=true"

expect.set_options(timeout=60_000)


def photograph(page, name):
    for scheme in ["dark", "light"] if SCREENSHOTS else []:
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=f"{SCREENSHOTS}/{name}-{scheme}.png")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).click()


def search(page, words):
    page.get_by_label("Name, id or parameter").fill(words)
