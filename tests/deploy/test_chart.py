"""What an API server does not check: that the objects fit each other and the server's command line."""

import json

import pytest

from moeserve.cli.flags import parse_command_line
from moeserve_loadtest.cli.flags import build_parser
from tests.deploy.chart import (
    CHART,
    EVERY_OPTION,
    KEDA,
    READY_VALUES,
    arguments_of,
    container_of,
    only,
    pod_templates,
    render,
)
from tests.deploy.dockerfile import final_environment
from tests.deploy.tools import run


def test_lint():
    run("helm", "lint", "--strict", "--kube-version=1.34.0", CHART)


@pytest.mark.parametrize("values_file", [None, *READY_VALUES])
def test_arguments_parse_and_agree_with_the_pod(values_file):
    objects = render(values_file, {"loadTest": {"enabled": True}})
    templates = pod_templates(objects)
    build_parser().parse_args(["serve", *templates.pop("load-test")["spec"]["containers"][0]["args"]])

    for component in ("prefill", "router"):
        templates.pop(component, None)
    for node, template in enumerate(templates.values()):
        (container,) = template["spec"]["containers"]
        group = {
            "LWS_GROUP_SIZE": str(len(templates)),
            "LWS_WORKER_INDEX": str(node),
            "LWS_LEADER_ADDRESS": "leader",
            "POD_IP": "10.1.2.3",
        }
        settings, remarks = parse_command_line(arguments_of(container, group), {})
        parallel, api = settings.parallel, settings.api
        assert not remarks
        assert (parallel.node_rank, parallel.nnodes) == (node, len(templates))

        gpus = container["resources"]["limits"].get("nvidia.com/gpu", 0)
        assert gpus == (parallel.world_size // parallel.nnodes if settings.runner.device == "cuda" else 0)
        delay = container["lifecycle"]["preStop"]["sleep"]["seconds"]
        assert template["spec"]["terminationGracePeriodSeconds"] >= delay + api.shutdown_timeout + 15
        ports = [port["containerPort"] for port in container.get("ports", [])]
        assert ports == ([] if node else [api.port, api.grpc_port])
        assert ("livenessProbe" in container) == (node == 0), "only node 0 listens"


def test_large_numbers_stay_whole():
    container = container_of(render(None, {"probes": {"startupSeconds": 2_000_000}}), "server")
    assert "--startup-timeout=2000000" in container["args"]


def test_everything_that_the_image_writes_to_is_a_volume():
    mounts = tuple(mount["mountPath"] for mount in container_of(render(), "server")["volumeMounts"])
    image = final_environment()
    for name in ("HOME", "HF_HOME", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "MOESERVE_TUNING_DIR"):
        assert image[name].startswith(mounts)


def selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    return selector["matchLabels"].items() <= labels.items() and all(
        labels[expression["key"]] in expression["values"] for expression in expressions
    )


@pytest.mark.parametrize(
    ("values_file", "kind", "ranks"),
    [
        ("deepseek-r1", "Deployment", {"server"}),
        ("deepseek-r1-two-nodes", "LeaderWorkerSet", {"server", "worker"}),
    ],
)
def test_objects_find_each_other(values_file, kind, ranks):
    objects = render(values_file, EVERY_OPTION)
    spec = {item["kind"]: item.get("spec") for item in objects}

    def selected(selector):
        templates = pod_templates(objects).items()
        return {name for name, template in templates if selects(selector, template["metadata"]["labels"])}

    assert selected({"matchLabels": spec["Service"]["selector"]}) == {"server"}
    assert selected(spec["InferencePool"]["selector"]) == {"server"}
    assert selected(spec["PodDisruptionBudget"]["selector"]) == ranks
    assert selected(spec["NetworkPolicy"]["podSelector"]) == ranks
    clients, peers = spec["NetworkPolicy"]["ingress"]
    assert [port["port"] for port in clients["ports"]] == [8000, 50051]
    assert selected(peers["from"][0]["podSelector"]) == ranks | {"load-test"}
    assert selects(spec["ServiceMonitor"]["selector"], only(objects, "Service")["metadata"]["labels"])

    workload = only(objects, kind)
    target = {"apiVersion": workload["apiVersion"], "kind": kind, "name": workload["metadata"]["name"]}
    assert spec["ScaledObject"]["scaleTargetRef"] == target
    assert "replicas" not in workload["spec"]
    claims = {item["metadata"]["name"] for item in objects if item["kind"] == "PersistentVolumeClaim"}
    volumes = pod_templates(objects)["server"]["spec"]["volumes"]
    assert {
        v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v
    } == claims


def test_the_router_finds_both_kinds_of_worker_and_they_accept_each_other():
    values = {"split": {"prefill": {"parallel": {"tensor": 2}}}}
    objects = render("qwen3-30b-a3b-fp8-split", EVERY_OPTION | values)
    labels = {name: template["metadata"]["labels"] for name, template in pod_templates(objects).items()}
    router = container_of(objects, "router")["args"]
    for flag, component, role, gpus in (
        ("prefill", "prefill", "producer", 2),
        ("decode", "server", "consumer", 1),
    ):
        selector = dict(word.split("=") for word in router[router.index(f"--{flag}-selector") + 1 :][:3])
        assert [name for name in labels if selects({"matchLabels": selector}, labels[name])] == [component]
        container = container_of(objects, component)
        settings = parse_command_line(arguments_of(container, {"POD_IP": "10.1.2.3"}), {}).settings
        kv = settings.kv
        assert (kv.nixl.kv_role, kv.kv_transfer_host) == (f"kv_{role}", "10.1.2.3")
        assert kv.kv_transfer_peers == ("10.0.0.0/8",)
        assert container["resources"]["limits"]["nvidia.com/gpu"] == settings.parallel.world_size == gpus
        assert "readinessProbe" in container
    policies = [item["spec"]["podSelector"] for item in objects if item["kind"] == "NetworkPolicy"]
    guarded = {name for name in labels if any(selects(policy, labels[name]) for policy in policies)}
    assert guarded == {"server", "prefill", "router"}


def test_the_dashboard_and_the_alerts_are_shipped():
    objects = render(None, EVERY_OPTION)
    shipped = json.loads(only(objects, "ConfigMap")["data"]["moeserve.json"])
    assert shipped == json.loads((CHART / "monitoring/dashboard.json").read_text())
    (group,) = only(objects, "PrometheusRule")["spec"]["groups"]
    for rule in group["rules"]:
        assert (
            rule["expr"].count("{") == rule["expr"].count('{namespace="restricted",job="test-moeserve"') > 0
        )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replica": 2}, "replica"),
        ({"parallel": {"tensor": 0}}, "tensor"),
        ({"args": ["--max-model-len", 1000000]}, "args"),
        ({"sharedMemory": "16GB"}, "sharedMemory"),
        ({"caches": {"models": {"volume": {"emptyDir": {}, "nfs": {}}}}}, "volume"),
        ({"parallel": {"data": 3, "nodes": 2}}, "3 ranks cannot be spread evenly over 2 nodes"),
        ({"ports": {"grpc": 8000}}, "must differ"),
        ({"multiNode": {"rdma": {"resources": {"rdma/ib": 1}}}}, "only for parallel.nodes above 1"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "follows from `parallel`"),
        ({"split": {"enabled": True}}, "split.peers"),
        ({"replicas": 2}, "Several pods would share"),
        ({"keda": KEDA}, "Several pods would share"),
        ({"rollout": {"maxSurge": 1}}, "Several pods would share"),
        ({"secrets": {"apiKey": {"value": "a", "existingSecret": "b"}}}, "not both"),
        ({"args": ["-tp", "2"]}, "Remove -tp from args"),
        ({"args": ["--data_parallel_size=2"]}, "Remove --data-parallel-size from args"),
        ({"args": ["--api-key=k"]}, "secrets.apiKey"),
        ({"args": ["--ssl-certfile=c"]}, "end TLS at a gateway"),
        ({"keda": {"enabled": True, "maxReplicas": 1}}, "keda.prometheusAddress"),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.name"),
    ],
)
def test_mistakes_are_named(values, cause):
    with pytest.raises(AssertionError, match=f"(?s)Error: .*{cause}"):
        render(None, values)
