"""Time the HTML report of simulated clusters, to build and to open: python -m benchmarks.report."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from tabulate import tabulate

from topodiag.analysis.analyze import analyze
from topodiag.analysis.result import Result
from topodiag.report.formats import render
from topodiag.report.view import View
from topodiag.runner.steps import simulate_diagnosis
from topodiag.simulate.faults import Fault
from topodiag.simulate.shapes import shape_for
from topodiag.simulate.simulator import Simulator
from topodiag.topology.fabric import Fabric

MOST_MB = 10
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def cases(gpus: int) -> dict[str, list[Fault]]:
    """Return the faults of each case. `5% slow` has the most findings that a diagnosis is meant for."""
    one = [Fault("endpoint", None, 0.5)]
    if gpus < 64:
        return {"healthy": [], "faulty": one}
    several = [*one, Fault("node", None, 0.7), Fault("uplinks", None, 0.5)]
    return {"healthy": [], "faulty": several, "5% slow": one * (gpus // 20)}


def time_to_open(page: Page, path: Path) -> tuple[float, float]:
    """Return the CPU seconds of the page's main thread, and the wall seconds, until it is painted."""
    page.goto("about:blank")
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    page.goto(path.resolve().as_uri(), timeout=0)
    wall_s = page.evaluate(PAINTED) / 1000
    metrics = {
        metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]
    }
    session.detach()
    if not page.get_attribute("body", "data-ready"):
        sys.exit(f"the script of {path} did not finish")
    return metrics["TaskDuration"], wall_s


def measure(page: Page, result: Result, path: Path, repeats: int) -> list[float]:
    """Return the file's MB, and the median seconds to build it and to open it."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        path.write_text(render(View(result), "html"), "utf-8")
        times.append((time.process_time() - start, *time_to_open(page, path)))
    return [path.stat().st_size / 1e6, *map(statistics.median, zip(*times, strict=True))]


def main() -> int:
    """Print the table; fail if a file is too large."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 512, 16384])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the pages here, with a screenshot of each"
    )
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 1360, "height": 900})
        for gpus in args.gpus:
            fabric = Fabric(shape_for(gpus, rails=8 if gpus >= 64 else 2).build())
            for case, faults in cases(gpus).items():
                result = analyze(simulate_diagnosis(Simulator(fabric, faults)))
                path = folder / f"{gpus}-{case.split()[-1]}.html"
                rows.append((gpus, case, len(result.findings), *measure(page, result, path, args.repeats)))
                if args.keep:
                    page.screenshot(path=path.with_suffix(".png"))
    headers = ("GPUs", "case", "findings", "MB", "build, CPU s", "open, CPU s", "open, wall s")
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
    return any(row[3] >= MOST_MB for row in rows)


if __name__ == "__main__":
    sys.exit(main())
