"""The Kubernetes manifests, against Kubernetes' schemas and against moonlet itself. No cluster is involved."""

import re
from pathlib import Path

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from fixtures.servers import serving_here
from moonlet import LoadError
from moonlet.entrypoints.cli.launch import parse
from moonlet.loading.hardware import device_of

VERSION = "1.34"
FILES = sorted((Path(__file__).parents[1] / "deploy").glob("*.yaml"))
RESOURCES = {path.name: list(yaml.safe_load_all(path.read_text())) for path in FILES}
each_file = pytest.mark.parametrize("resources", RESOURCES.values(), ids=[*RESOURCES])


def pods(resources):
    """The one that serves comes first."""
    spec = resources[0]["spec"]
    group = spec.get("leaderWorkerTemplate")
    return [group["leaderTemplate"], group["workerTemplate"]] if group else [spec["template"]]


def launch(resources, index):
    """With the variables that the controller and the pod's own `env` give."""
    [container], size = pods(resources)[index]["spec"]["containers"], machines(resources)
    values = {"LWS_GROUP_SIZE": size, "LWS_WORKER_INDEX": index, "LWS_LEADER_ADDRESS": "leader"} if size > 1 else {}
    values |= {variable["name"]: "127.0.0.1" for variable in container.get("env", ())}
    command, *line = (re.sub(r"\$\((\w+)\)", lambda name: str(values[name[1]]), word) for word in container["args"])
    assert command == "serve"
    return container, parse(line, {})


def machines(resources):
    return resources[0]["spec"].get("leaderWorkerTemplate", {}).get("size", 1)


@each_file
def test_they_fit_the_schemas(resources):
    """No package has the schema of a LeaderWorkerSet. Nearly all of one is its pods, which have Kubernetes' own."""
    templates = [{"apiVersion": "v1", "kind": "PodTemplate", "template": pod} for pod in pods(resources)]
    for resource in *templates, *(each for each in resources if each["kind"] != "LeaderWorkerSet"):
        validate(resource, VERSION, strict=True)
    with pytest.raises(ValidationError, match="readynessProbe"):
        spec = {"containers": [{"name": "a", "readynessProbe": {}}]}
        validate(templates[0] | {"template": {"spec": spec}}, VERSION, strict=True)


@each_file
def test_the_launch_lines_parse_and_fit_their_pods(resources):
    _, leader = launch(resources, 0)
    for index, pod in enumerate(pods(resources)):
        container, own = launch(resources, index)
        assert not own.notices and (own.settings.parallel.node_rank, own.settings.parallel.nnodes) == (
            index,
            machines(resources),
        )
        assert (own.settings.model.model, own.settings.parallel.ranks) == (
            leader.settings.model.model,
            leader.settings.parallel.ranks,
        )
        assert container["resources"]["limits"]["nvidia.com/gpu"] == own.settings.parallel.local_ranks
        volumes = [each["name"] for each in pod["spec"]["volumes"]]
        volumes += [claim["metadata"]["name"] for claim in resources[0]["spec"].get("volumeClaimTemplates", ())]
        assert sorted(volumes) == sorted(mount["name"] for mount in container["volumeMounts"])


@each_file
def test_running_requests_get_their_time(resources):
    delays = [
        int(pod["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1]) for pod in pods(resources)
    ]
    drained = delays[0] + launch(resources, 0)[1].options.shutdown_timeout
    assert all(drained < pod["spec"]["terminationGracePeriodSeconds"] for pod in pods(resources))
    assert all(drained < delay for delay in delays[1:])


def test_probes_scrapes_and_services_find_the_server(llama):
    paths = set()
    for resources in RESOURCES.values():
        (container, own), (pod, *workers) = launch(resources, 0), pods(resources)
        assert container["ports"] == [{"name": "http", "containerPort": own.options.port}]
        assert own.options.host == "0.0.0.0" and not own.options.headless
        probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
        scrape = pod["metadata"]["annotations"]
        assert {probe["port"] for probe in probes} == {"http"} and scrape["prometheus.io/port"] == str(own.options.port)
        paths |= {scrape["prometheus.io/path"], *(probe["path"] for probe in probes)}
        for service in (each["spec"] for each in resources if each["kind"] == "Service"):
            chosen = [service["selector"].items() <= each["metadata"]["labels"].items() for each in (pod, *workers)]
            assert chosen == [True, *[False] * len(workers)] and service["ports"][0]["targetPort"] == "http"
    with serving_here(llama) as server:
        assert {path: server.http.get(path).status_code for path in paths} == {"/health": 200, "/metrics": 200}


@each_file
def test_a_pod_that_finds_no_gpu_fails_and_does_not_take_the_cpu(resources, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for index in range(len(pods(resources))):
        with pytest.raises(LoadError, match="--device is cuda"):
            device_of(launch(resources, index)[1].settings)
