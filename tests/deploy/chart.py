"""Renders the chart, and turns its containers into commands as a kubelet would."""

import base64
import json
import os
import re
import sys

import yaml

from tests.deploy.tools import DEPLOY, run
from tests.support.server import PYTHONPATH

CHART = DEPLOY / "chart"
READY_VALUES = sorted(path.stem for path in (DEPLOY / "values").glob("*.yaml"))
NAME, NAMESPACE = "test-moeserve", "restricted"
SHARED = {"accessMode": "ReadWriteMany"}
TIER = {"labelSelector": {"matchLabels": {"tier": "1"}}}
KEDA = {"enabled": True, "prometheusAddress": "http://prometheus.monitoring:9090"}
EVERY_OPTION = {
    "image": {"digest": "sha256:" + "0" * 64, "pullSecrets": ["registry"]},
    "caches": {"models": SHARED | {"storageClass": "fast"}, "kernels": SHARED},
    "secrets": {"apiKey": {"value": "key: #1"}, "hfToken": {"existingSecret": "hub"}},
    "service": {"type": "LoadBalancer", "annotations": {"example.com/internal": "true"}},
    "rollout": {"maxSurge": 1, "maxUnavailable": 0},
    "disruptionBudget": {"maxUnavailable": "25%"},
    "networkPolicy": {
        "from": [{"namespaceSelector": {"matchLabels": {"team": "chat"}}}],
        "egress": [{"ports": [{"port": 443}]}],
    },
    "monitoring": {
        name: {"enabled": True, "labels": {"release": "metrics"}}
        for name in ("serviceMonitor", "alerts", "dashboard")
    },
    "keda": KEDA | {"authenticationRef": "prometheus"},
    "inferencePool": {
        "enabled": True,
        "protocol": "grpc",
        "endpointPicker": {"name": "picker"},
        "gateways": [{"name": "gateway"}],
    },
    "loadTest": {"enabled": True, "args": ["--backend", "grpc-chat", "--duration=10"]},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "envFrom": [{"configMapRef": {"name": "proxy"}}],
    "volumes": [{"name": "placement", "configMap": {"name": "placement"}}],
    "volumeMounts": [{"name": "placement", "mountPath": "/placement"}],
    "podAnnotations": {"example.com/networks": "a,b"},
    "podLabels": {"tier": "1"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "spot", "operator": "Exists"}],
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack", **TIER}]
        }
    },
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule", **TIER}
    ],
    "priorityClassName": "system-cluster-critical",
    "runtimeClassName": "nvidia",
    "serviceAccountName": "default",
}


def helm(verb, values_file, values, *flags, release="test"):
    ready = [f"--values={DEPLOY}/values/{values_file}.yaml"] if values_file else []
    arguments = [release, CHART, f"--namespace={NAMESPACE}", *ready, "--values=-", *flags]
    return run("helm", verb, *arguments, input=json.dumps(values or {}))


def render(values_file=None, values=None, release="test"):
    text = helm("template", values_file, values, "--kube-version=1.34.0", release=release)
    return [item for item in yaml.safe_load_all(text) if item]


def only(objects, kind):
    (found,) = (item for item in objects if item["kind"] == kind)
    return found


def pod_templates(objects):
    """By component: server, worker, prefill, router or load-test."""
    found = []
    for item in objects:
        spec = item.get("spec", {})
        holder = spec.get("leaderWorkerTemplate", spec)
        found += [holder[key] for key in ("template", "leaderTemplate", "workerTemplate") if key in holder]
    return {template["metadata"]["labels"]["app.kubernetes.io/component"]: template for template in found}


def container_of(objects, component):
    (container,) = pod_templates(objects)[component]["spec"]["containers"]
    return container


def arguments_of(container, variables):
    return [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in container["args"]]


def as_process(objects, component):
    """The container's command, and its environment on top of ours."""
    container = container_of(objects, component)
    variables = {entry["name"]: _value(entry, container, objects) for entry in container["env"]}
    command = [sys.executable, "-m", *container["command"], *arguments_of(container, variables)]
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return command, inherited | {"PYTHONPATH": PYTHONPATH} | variables


def _value(entry, container, objects):
    match entry:
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            secret = only(objects, "Secret")
            assert secret["metadata"]["name"] == name
            return base64.b64decode(secret["data"][key]).decode()
        case {"valueFrom": {"resourceFieldRef": {"resource": resource}}}:
            kind, name = resource.split(".")
            return container["resources"][kind][name]
    return entry["value"]
