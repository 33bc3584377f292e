"""The dashboard, the alerts and KEDA's triggers against a real Prometheus and a real server."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from tests.deploy.chart import CHART, KEDA, NAME, NAMESPACE, as_process, only, render
from tests.deploy.tools import DEPLOY, background, free_ports, program, run, status_of
from tests.support.server import PATIENCE_SECONDS, wait_until

ALERTS = CHART / "monitoring/alerts.yaml"
ALERT_CASES = Path(__file__).with_name("alert_cases.yaml")
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())


def alert_rules():
    return [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


def test_each_alert_fires_and_clears(tmp_path):
    """Each case is healthy for an hour, at fault for the next, and healthy again in the third."""
    cases, rules = yaml.safe_load(ALERT_CASES.read_text()), alert_rules()
    assert list(cases) == [rule["alert"] for rule in rules]
    tests = []
    for rule in rules:
        name, case = rule["alert"], cases[rule["alert"]]
        alert = {"exp_labels": case["labels"] | rule["labels"], "exp_annotations": rule["annotations"]}
        expected = {"59m": [], "119m": [alert], "179m": []}
        tests.append(
            {
                "interval": "1m",
                "input_series": [{"series": key, "values": values} for key, values in case["series"].items()],
                "alert_rule_test": [
                    {"alertname": name, "eval_time": time, "exp_alerts": alerts}
                    for time, alerts in expected.items()
                ],
            }
        )
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    run("promtool", "test", "rules", tmp_path / "tests.yaml")


@contextmanager
def running_prometheus(folder, target):
    """Compose's own configuration, with the labels that a ServiceMonitor would give."""
    config = yaml.safe_load((DEPLOY / "compose/prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [target], "labels": {"namespace": NAMESPACE, "job": NAME}}]
    (folder / "prometheus.yml").write_text(json.dumps(config))
    (folder / ALERTS.name).symlink_to(ALERTS)
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with (
        background(program("prometheus"), *flags, cwd=folder) as server,
        httpx.Client(base_url=f"http://{address}", timeout=60) as client,
    ):
        wait_until(lambda: status_of(server, client, "/-/ready") == 200)
        yield client


def has_data(prometheus, query):
    reply = prometheus.get("/api/v1/query", params={"query": query})
    assert reply.is_success, f"{query}: {reply.text}"
    values = [float(sample["value"][1]) for sample in reply.json()["data"]["result"]]
    return bool(values) and all(map(math.isfinite, values))


def dashboard_queries(prometheus):
    """With the variables filled in as Grafana would."""
    variables = {"__rate_interval": "1m"}

    def fill(query):
        return re.sub(r"\$(\w+)", lambda name: variables[name[1]], query)

    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            reply = prometheus.get(f"/api/v1/label/{label}/values", params={"match[]": fill(series)})
            (variables[variable["name"]],) = reply.json()["data"]
    return [fill(target["expr"]) for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def put_load(client):
    def ask(index):
        body = {
            "prompt": f"{'to be or not ' * 4}{index}",
            "max_tokens": 24,
            "temperature": 0,
            "ignore_eos": True,
        }
        client.post("/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask, range(4)))


def test_every_query_returns_data_under_load(tiny_model, tmp_path):
    """Expert parallelism and drafts are on, so that their panels have data too."""
    http, grpc = free_ports(2)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    values = {
        "model": str(tiny_model),
        "args": [
            "--kv-cache-memory-bytes=32M",
            "--max-num-seqs=4",
            f"--speculative-config={json.dumps(drafts)}",
        ],
        "parallel": {"data": 2, "expert": True},
        "resources": {"requests": {"cpu": "1"}},
        "ports": {"http": http, "grpc": grpc},
        "keda": KEDA,
    }
    objects = render("cpu-trial", values)
    command, environment = as_process(objects, "server")
    with (
        running_prometheus(tmp_path, f"127.0.0.1:{http}") as prometheus,
        background(*command, env=environment) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{http}", timeout=120) as client,
    ):
        wait_until(lambda: status_of(server, client, "/ready") == 200, PATIENCE_SECONDS)
        wait_until(lambda: has_data(prometheus, "moeserve_ready == 1"))
        (group,) = prometheus.get("/api/v1/rules").json()["data"]["groups"]
        queries = [
            *dashboard_queries(prometheus),
            *(trigger["metadata"]["query"] for trigger in only(objects, "ScaledObject")["spec"]["triggers"]),
            *(series for rule in group["rules"] for series in re.findall(r"[\w:]+\{.*?\}", rule["query"])),
        ]
        for _ in range(30):
            put_load(client)
            if not (queries := [query for query in queries if not has_data(prometheus, query)]):
                break
        assert queries == []
        server.process.terminate()
        server.wait_for_exit()
