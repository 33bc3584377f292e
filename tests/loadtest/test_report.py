import csv
import html
import io
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from moeserve_loadtest.cli.main import main
from moeserve_loadtest.results.points import number
from tests.loadtest.mock_server import MockServer, Script
from tests.loadtest.recorded import analysed, closed_loop, record, save, vllm_summary

SCRIPT = "</title></svg><script>document.title='ran'</script>"
LABEL = f"=1+1 | $x$ {SCRIPT}"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
# Opens the report in a frame, and writes down what the browser made of it.
INSPECTOR = """<iframe src="report.html" width="%d" height="900"></iframe><pre></pre><script>
const GRID = "rgb(238, 242, 246)";
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  all("summary").forEach((summary) => summary.parentNode.open || summary.click());
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    text: page.body.innerText,
    scripts: all("script").length,
    external: all("[src], link, a[href]").length + frames[0].performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    charts: all("[role=img]").map((chart) => ({
      name: chart.ariaLabel,
      height: chart.querySelector("svg").getBoundingClientRect().height,
      drawn: [...chart.querySelectorAll("path[clip-path]")].some((path) => path.style.stroke != GRID),
    })),
  });
};
</script>"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A real sweep, in which every text that a user controls is awkward."""
    folder = tmp_path_factory.mktemp("report")
    (folder / "prompts.jsonl").write_text(json.dumps({"prompt": f"Prompt {SCRIPT}", "output_tokens": 5}))
    flags = "--max-concurrency 1 4 --num-prompts 8 --save-detailed --result-filename sweep.json"
    paths = ["--dataset-path", folder / "prompts.jsonl", "--result-dir", folder]
    with MockServer(lambda n: Script(0.02, 0.005, fault="error" if n == 9 else None), metrics=True) as server:
        words = ["sweep", "--base-url", server.url, *paths, "--label", LABEL, "--metadata", f"@note={SCRIPT}"]
        assert main([*map(str, words), *flags.split()]) == 0
    return folder / "sweep.json"


@pytest.fixture(scope="module")
def page(results):
    assert main(["report", str(results), "-o", str(results.parent / "report.html"), "--title", SCRIPT]) == 0
    return results.parent / "report.html"


@pytest.mark.skipif(BROWSER is None, reason="needs chromium")
@pytest.mark.parametrize("width", [1280, 400])
def test_a_browser_draws_the_page_and_users_text_stays_text(page, tmp_path, width):
    (inspector := page.parent / f"inspector-{width}.html").write_text(INSPECTOR % width)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
        --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom""".split()  # noqa: SIM905
    flags += [f"--user-data-dir={tmp_path}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [BROWSER, *flags, inspector.as_uri()], capture_output=True, text=True, check=True
    ).stdout
    seen = json.loads(html.unescape(re.search(r"<pre>(.*?)</pre>", dom, re.DOTALL)[1]))
    assert (seen["title"], seen["scripts"], seen["external"], seen["overflow"]) == (SCRIPT, 0, 0, 0)
    for text in (LABEL, f"Prompt {SCRIPT}", "1 × error in stream: The engine died."):
        assert text in seen["text"]
    names = [chart["name"] for chart in seen["charts"]]
    assert names[:2] == ["Time per output token", "Time to first token"]
    for name in ("Requests", "Output", "Server queue", "Server cache", "Draft acceptance by position"):
        assert names.count(name) == 2
    assert "Inter-token latency" in names
    assert all(chart["height"] > 50 and chart["drawn"] for chart in seen["charts"])


def test_the_page_gives_the_results_figures(results, page):
    for run in map(json.loads, results.read_text().splitlines()):
        assert f"<td>{number(run['p99_ttft_ms'])}</td>" in page.read_text()
        assert f"<dt>Output tokens</dt> <dd>{run['total_output_tokens']}</dd>" in page.read_text()
    assert "<script" not in page.read_text()


def test_markdown_renders_a_label_as_text(cli, results, tmp_path):
    out = cli("report", results, save(tmp_path / "other.json", closed_loop(0)), "--format", "markdown").out
    rendered = MarkdownIt("commonmark").enable("table").render(out)
    assert html.unescape(re.search(r"<td>(.*?)</td>", rendered)[1]) == LABEL
    assert "<script" not in rendered


def test_csv_holds_exact_figures_and_no_formula(cli, results):
    rows = list(csv.DictReader(io.StringIO(cli("report", results, "--format", "csv").out)))
    runs = [json.loads(line) for line in results.read_text().splitlines()]
    assert [float(row["p99_ttft_ms"]) for row in rows] == [run["p99_ttft_ms"] for run in runs]
    assert (rows[0]["label"], rows[0]["'@note"]) == ("'" + LABEL, SCRIPT)


def test_vllms_files_join_ours_with_a_comparison(cli, tmp_path):
    (theirs := tmp_path / "vllm.json").write_text("\n".join(json.dumps(vllm_summary(n)) for n in (2, 4)))
    ours = save(tmp_path / "ours.json", closed_loop(0, concurrency=2), closed_loop(0))
    assert cli("report", theirs, ours).status == 0
    assert (tmp_path / "report.html").read_text().count("<th>A: vllm</th><th>B: ours</th>") == 2


def test_vllms_files_of_one_run_each_make_one_curve(cli, tmp_path):
    for concurrency in (2, 4):
        summary = vllm_summary(concurrency, total_input_tokens=10_000 + 100 * concurrency)
        summary["output_throughput"] *= concurrency
        (tmp_path / f"{concurrency}.json").write_text(json.dumps(summary))
    assert cli("report", "2.json", "4.json").status == 0
    curves = re.search(r'id="curves".*?</section>', (tmp_path / "report.html").read_text(), re.DOTALL)[0]
    assert "×2" in curves and "×4" in curves
    assert "<i " not in curves  # a second curve would need a legend


def test_a_run_with_no_success_still_has_a_page(cli, tmp_path):
    path = save(tmp_path / "bad.json", analysed([record(0, [1.0], failure="timeout", error="No end.")]))
    assert cli("report", path).status == 0
    assert "1 × timeout" in (tmp_path / "report.html").read_text()


def test_a_report_never_replaces_its_results(cli, results):
    assert "would replace" in cli("report", results, "-o", results, "--format", "csv").err


def test_a_report_keeps_the_file_that_was_there(cli, results, tmp_path):
    (tmp_path / "notes.md").write_text("Mine")
    assert "kept as notes.md.~1~" in cli("report", results, "-o", "notes.md").err
    assert (tmp_path / "notes.md.~1~").read_text() == "Mine"
    assert (tmp_path / "notes.md").read_text().startswith("# Load test")


def test_warnings_of_one_kind_are_merged(cli, tmp_path):
    runs = [closed_loop(0, concurrency=n) for n in (1, 2, 4)]
    for n, (run, why) in enumerate(zip(runs, ("", "", ": its template alone takes 70"), strict=True)):
        run.warnings = [f"The server counted 7{n}.5 tokens a prompt, where 64 were asked for{why}."]
    runs[1].warnings.append("The load tester may be the bottleneck: it used 99% of a core.")
    runs[2].warnings.append("The load tester may be the bottleneck: it sent requests up to 90 ms late.")
    path = save(tmp_path / "sweep.json", *runs)
    assert cli("report", path).status == 0
    banners = re.findall(r'<p class="warning"><b>(.*?)</b>', (tmp_path / "report.html").read_text())
    assert banners == ["All 3 loads, such as concurrency 1.", "2 of 3 loads, such as concurrency 2."]
    assert cli("report", path, "--format", "markdown").out.count("were asked for") == 1


def test_without_matplotlib_the_extra_is_named(cli, results, monkeypatch):
    for name in ("page", "charts"):
        monkeypatch.delitem(sys.modules, f"moeserve_loadtest.report.{name}", raising=False)
        monkeypatch.delattr(f"moeserve_loadtest.report.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`report` extra" in cli("report", results).err
    assert cli("report", results, "-o", "report.md").status == 0
