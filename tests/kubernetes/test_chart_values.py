"""What the Helm chart makes of its values."""

import subprocess

import pytest
import yaml

from gpuledger.integrations.kubernetes.rbac import READ_RULES
from tests.kubernetes.agent_image import CHECKOUT
from tests.kubernetes.api_server import kubernetes_program

REQUIRED = f"image=agent:1,server=https://ledger.test,mirror=prod,caPin={'a' * 64}"

pytestmark = pytest.mark.system


def render(values, folder):
    command = [kubernetes_program("helm"), "template", CHECKOUT / "deploy/helm/gpuledger"]
    command += [f"--set={REQUIRED}", f"--set={values}"]
    return subprocess.run(command, env={"HOME": str(folder)}, capture_output=True, text=True)


def rules(values, folder):
    made = yaml.safe_load_all(render(values, folder).stdout)
    return [rule for each in made if each["kind"] == "ClusterRole" for rule in each["rules"]]


def test_the_mirrors_account_only_reads_unless_it_is_given_more(tmp_path):
    keys = {"nonResourceURLs": ["/openid/v1/jwks"], "verbs": ["get"]}
    assert rules("", tmp_path) == [*READ_RULES, keys]
    eviction = {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]}
    assert rules("mirrorAccount.may={stop}", tmp_path) == [*READ_RULES, keys, eviction]
    assert rules("mirrorAccount.create=false", tmp_path) == []


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ("image=", "Set image"),
        ("server=http://ledger.test", "https URL"),
        (f"caPin=secret.{'a' * 64}", "Do not give the whole token"),
        ("mirror=a/b", "Set mirror"),
        ("mirrorAccount.may={place}", "cordon"),
        ("sever=x", "sever"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, said, tmp_path):
    done = render(values, tmp_path)
    assert done.returncode
    assert said in done.stderr
