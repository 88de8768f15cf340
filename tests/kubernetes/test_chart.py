"""The chart under both Helms. Nothing here asks a cluster."""

import os
import subprocess

import pytest
import yaml

from tests.kubernetes.lab import CHART, HELMS

pytestmark = [pytest.mark.kubernetes, pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]

IMAGE, NAMESPACES = "image.repository=example/stallwatch", "namespaces={training}"


@pytest.fixture(params=HELMS)
def helm(request):
    if not HELMS[request.param].exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Helm is not installed; run .ci/kubernetes.sh")

    def run(action, *settings):
        command = [HELMS[request.param], action, CHART, *(f"--set={each}" for each in settings)]
        return subprocess.run(command, env={"KUBECONFIG": os.devnull}, capture_output=True, text=True)

    return run


def test_it_passes_lint_with_its_defaults_and_with_every_option(helm):
    for settings in ((), (IMAGE, NAMESPACES, "webhook.certManager=true", "limits.deletePods=true")):
        done = helm("lint", *settings)
        assert done.returncode == 0, done.stdout + done.stderr


def test_a_missing_or_mistyped_value_is_named(helm):
    assert "name the namespaces" in helm("template", IMAGE).stderr
    assert "name the image" in helm("template", NAMESPACES).stderr
    assert "afterr" in helm("template", IMAGE, NAMESPACES, "policy.stall.afterr=5m").stderr


def test_the_webhook_and_cert_manager_are_options(helm):
    def kinds(*settings):
        return {each["kind"] for each in yaml.safe_load_all(helm("template", NAMESPACES, *settings).stdout) if each}

    assert kinds("webhook.enabled=false") == {"Role", "RoleBinding", "ClusterRole"}
    assert kinds(IMAGE, "webhook.certManager=true") - kinds(IMAGE) == {"Issuer", "Certificate"}
