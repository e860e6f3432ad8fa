import re

import kubernetes_validate
import pytest
import yaml

from app.settings import Settings
from tests.e2e.worker import ROOT

FOLDER = ROOT / "docker/kubernetes"
KUSTOMIZATION = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())
RESOURCES = [yaml.safe_load((FOLDER / name).read_text()) for name in KUSTOMIZATION["resources"]]
BY_KIND = {resource["kind"]: resource for resource in RESOURCES}
POD = BY_KIND["Deployment"]["spec"]["template"]
POD_VARIABLES = dict(line.split("=", 1) for line in KUSTOMIZATION["configMapGenerator"][0]["literals"])
COMPOSE = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())


@pytest.mark.parametrize("version", ["1.28", "1.37"])
@pytest.mark.parametrize("kind", BY_KIND)
def test_each_manifest_fits_the_kubernetes_schema(kind, version):
    assert kubernetes_validate.validate(BY_KIND[kind], version, strict=True) == version


def test_the_kustomization_leaves_no_manifest_out():
    assert {path.name for path in FOLDER.iterdir()} == {"kustomization.yaml", *KUSTOMIZATION["resources"]}


def test_the_service_and_the_disruption_budget_select_the_workers():
    assert BY_KIND["Service"]["spec"]["selector"] == POD["metadata"]["labels"]
    assert BY_KIND["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]


def test_the_autoscaler_follows_a_metric_that_exists(series):
    (metric,) = BY_KIND["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] in series


def test_no_worker_is_killed_before_it_has_drained():
    pause = int(POD["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert POD["spec"]["terminationGracePeriodSeconds"] > pause + int(POD_VARIABLES["DRAIN_SECONDS"])
    worker = COMPOSE["x-worker"]
    assert int(worker["stop_grace_period"].removesuffix("s")) > int(worker["environment"]["DRAIN_SECONDS"])


def test_every_variable_given_to_a_worker_is_a_setting():
    given = {*POD_VARIABLES, *COMPOSE["x-worker"]["environment"]} - {"HF_TOKEN"}
    assert given <= {name.upper() for name in Settings.model_fields}


def test_compose_gives_haproxy_every_worker_and_every_variable_that_it_reads():
    services = dict(COMPOSE["services"])
    given = services.pop("haproxy")["environment"]
    assert set(given) == set(re.findall(r'"\$\{?(\w+)', (ROOT / "docker/haproxy.cfg").read_text()))
    addresses = {value for name, value in given.items() if name.startswith("WORKER_")}
    assert addresses == {f"{name}:8000" for name in services}


def test_workers_get_the_shared_memory_that_nccl_needs():
    mounts = {mount["mountPath"]: mount["name"] for mount in POD["spec"]["containers"][0]["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in POD["spec"]["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"] == {"medium": "Memory", "sizeLimit": "1Gi"}
    assert COMPOSE["x-worker"]["shm_size"] == "1g"
