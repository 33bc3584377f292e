"""The chart against a real API server."""

import os
import re

import pytest

from tests.deploy.chart import (
    EVERY_OPTION,
    NAME,
    NAMESPACE,
    READY_VALUES,
    helm,
    only,
    pod_templates,
    render,
)
from tests.deploy.cluster import CUSTOM_KINDS, running_cluster
from tests.deploy.tools import run

NO_EXCEPTION = {"multiNode": {"rdma": {"lockMemory": False}}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_namespace("restricted")
        cluster.add_namespace("privileged")
        cluster.define_custom_kinds()
        account = {"name": f"{NAME}-router", "namespace": NAMESPACE}  # a dry run of a pod looks it up
        cluster.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})
        runtime = {"kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}
        cluster.create({"apiVersion": "node.k8s.io/v1", **runtime})
        yield cluster


def pods(objects):
    """The API server only warns of a template that breaks a profile, but refuses a pod."""
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": template["metadata"] | {"name": name},
            "spec": template["spec"],
        }
        for name, template in pod_templates(objects).items()
    ]


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["as it is", "with every option"])
@pytest.mark.parametrize("values_file", [None, *READY_VALUES])
def test_objects_are_accepted_and_pods_are_restricted(cluster, values_file, options):
    objects = render(values_file, options | NO_EXCEPTION)
    assert pods(objects)
    for item in objects + pods(objects):
        if item["kind"] != "ServiceAccount":  # the fixture has made it
            assert cluster.objection(item) is None, item["kind"]


def test_rdma_needs_only_the_documented_exception(cluster):
    objects = render("deepseek-r1-two-nodes")
    assert [cluster.objection(item) for item in objects] == [None] * len(objects)
    leader, worker = pods(objects)
    for pod in (leader, worker):
        assert cluster.objection(pod, "privileged") is None
        violations = cluster.objection(pod).partition('"restricted:latest": ')[2]
        assert '"IPC_LOCK"' in violations
        assert (
            re.sub(r" \(.*?\)", "", violations)
            == "unrestricted capabilities, runAsNonRoot != true, runAsUser=0"
        )


def test_the_longest_release_name_is_accepted(cluster):
    objects = render("deepseek-r1-two-nodes", EVERY_OPTION, release="a.b" + "c" * 50)
    assert [cluster.objection(item) for item in objects] == [None] * len(objects)
    # The controller labels workers with this name, the group's index and a hash.
    assert len(only(objects, "LeaderWorkerSet")["metadata"]["name"] + "-999-0123456789") <= 63


def test_a_misspelt_field_is_noticed(cluster):
    objects = render(None, {"tolerations": [{"kee": "spot"}]})
    assert "unknown field" in cluster.objection(only(objects, "Deployment"))


@pytest.mark.skipif(not os.environ.get("MOESERVE_TEST_CRDS"), reason="needs MOESERVE_TEST_CRDS")
@pytest.mark.parametrize("kind", CUSTOM_KINDS)
def test_published_schemas_are_in_force(cluster, kind):
    item = only(render("deepseek-r1-two-nodes", EVERY_OPTION), kind)
    item["spec"]["misspelt"] = 1
    assert "unknown field" in cluster.objection(item)


def test_a_release_installs_upgrades_and_leaves_its_caches(cluster):
    target = f"--kubeconfig={cluster.kubeconfig}"
    notes = helm("install", "qwen3-30b-a3b-fp8", {"loadTest": {"enabled": True}}, target, release="life")
    name = NAME.replace("test", "life")
    assert f"service/{name}" in notes
    helm(
        "upgrade",
        "qwen3-30b-a3b-fp8-dp4-ep4",
        {"loadTest": {"enabled": True, "args": []}},
        target,
        release="life",
    )
    deployment = cluster.client.get(f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{name}").json()
    assert deployment["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": "4"
    }

    run("helm", "uninstall", "life", f"--namespace={NAMESPACE}", target)
    claims = cluster.client.get(f"/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims").json()["items"]
    kept = [claim["metadata"]["name"] for claim in claims if "deletionTimestamp" not in claim["metadata"]]
    assert kept == [f"{name}-kernels", f"{name}-models"]
