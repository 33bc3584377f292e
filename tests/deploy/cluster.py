"""A real kube-apiserver and etcd on the loopback interface. No controller or kubelet runs, so no pod does."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import httpx
import yaml

from tests.deploy.chart import NAMESPACE
from tests.deploy.tools import background, free_ports, program, run, status_of
from tests.support.server import PATIENCE_SECONDS, wait_until

TOKEN = "test-token"
CUSTOM_KINDS = {
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "InferencePool": "inference.networking.k8s.io/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


class Cluster:
    def __init__(self, client, kubeconfig):
        self.client = client
        self.kubeconfig = kubeconfig

    def objection(self, item, namespace=NAMESPACE):
        """What a strict dry run refuses or warns of, if anything."""
        item = item | {"metadata": item["metadata"] | {"namespace": namespace}}
        reply = self.client.post(
            _path(item), json=item, params={"dryRun": "All", "fieldValidation": "Strict"}
        )
        return reply.headers.get("Warning") if reply.is_success else reply.json()["message"]

    def create(self, item):
        reply = self.client.post(_path(item), json=item)
        assert reply.is_success, reply.text

    def add_namespace(self, profile):
        """It is named after the Pod Security profile that it enforces."""
        metadata = {"name": profile, "labels": {"pod-security.kubernetes.io/enforce": profile}}
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        account = {"name": "default", "namespace": profile}
        self.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})

    def define_custom_kinds(self):
        published = published_definitions()
        for kind, api_version in CUSTOM_KINDS.items():
            self.create(published[kind] if published else _definition_without_schema(kind, api_version))
        paths = [f"/apis/{api_version}/{_plural(kind)}" for kind, api_version in CUSTOM_KINDS.items()]
        wait_until(lambda: all(self.client.get(path).is_success for path in paths))


def published_definitions():
    """By kind, from the folder that MOESERVE_TEST_CRDS names."""
    folder = os.environ.get("MOESERVE_TEST_CRDS")
    files = Path(folder).glob("*.yaml") if folder else []
    crds = [yaml.load(path.read_text(), yaml.CSafeLoader) for path in files]
    return {crd["spec"]["names"]["kind"]: crd for crd in crds}


def _definition_without_schema(kind, api_version):
    group, version = api_version.split("/")
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{_plural(kind)}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},  # groups under k8s.io need it
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": _plural(kind)},
            "versions": [{"name": version, "served": True, "storage": True, "schema": anything}],
        },
    }


def _plural(kind):
    name = kind.lower()
    return name[:-1] + "ies" if name.endswith("y") else name + ("es" if name.endswith("s") else "s")


def _path(item):
    version, namespace = item["apiVersion"], item["metadata"].get("namespace")
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{_plural(item['kind'])}"


@contextmanager
def running_cluster(folder):
    port, *etcd_ports = free_ports(3)
    store, peer = (f"http://127.0.0.1:{number}" for number in etcd_ports)
    key, tokens, url = folder / "key.pem", folder / "tokens.csv", f"https://127.0.0.1:{port}"
    run("openssl", "genrsa", "-out", key, 2048)
    tokens.write_text(f"{TOKEN},admin,admin,system:masters\n")
    etcd = [
        *(program("etcd"), f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
    ]
    api_server = [
        *(program("kube-apiserver"), f"--etcd-servers={store}", f"--cert-dir={folder}/certificates"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *(
            f"--service-account-issuer={url}",
            f"--token-auth-file={tokens}",
            "--endpoint-reconciler-type=none",
        ),
    ]
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with (
        background(*etcd),
        background(*api_server) as server,
        httpx.Client(base_url=url, headers=headers, verify=False, timeout=60, trust_env=False) as client,
    ):
        wait_until(lambda: status_of(server, client, "/readyz") == 200, PATIENCE_SECONDS)
        yield Cluster(client, _write_kubeconfig(folder / "kubeconfig", url))


def _write_kubeconfig(path, url):
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
    }
    path.write_text(json.dumps(config))
    return path
