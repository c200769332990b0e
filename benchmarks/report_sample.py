"""Remake reports/sample.html and docs/report.png from a real run: python -m benchmarks.report_sample.

It diagnoses a fabric of network namespaces in which one NIC is at half rate, so it needs root.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

import topodiag
from tests.lab.fabric import Lab, why_no_lab
from tests.launching import TOPODIAG
from topodiag.errors import Exit
from topodiag.report.redaction import FOLDER

WIDTH = 1320
ROOT = Path(__file__).resolve().parents[1]
PAGE, PICTURE = ROOT / "reports" / "sample.html", ROOT / "docs" / "report.png"


def diagnose() -> topodiag.Result:
    """Return the result of a diagnosis over real packets."""
    with Lab(nodes=4, rails=4, mbit=100) as lab:
        lab.set_rate("node2/rail1", "leaf1", 50)
        done = lab.run(
            [*TOPODIAG, "diagnose", "--topology", lab.topology, "--transport", "tcp", "--out", "run"]
        )
        print(done.stdout)
        if done.returncode != Exit.FAIL:
            sys.exit(done.stderr)
        return topodiag.analyze(lab.folder / "run")


def main() -> None:
    """Write the page, and a picture of its first screen."""
    if reason := why_no_lab():
        sys.exit(reason)
    PAGE.write_text(topodiag.render_report(replace(diagnose(), folder=FOLDER)), "utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900}, device_scale_factor=1.5)
        page.goto(PAGE.as_uri())
        height = page.locator("#fabric").evaluate("fabric => fabric.getBoundingClientRect().bottom + 13")
        page.screenshot(path=PICTURE, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


if __name__ == "__main__":
    main()
