"""The files in configs/, held to the real flags, the real metrics and a real Prometheus."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from serving import wait_until
from spillgate.engine.offload.peer.config import parse_transfer_config
from spillgate.server.cli import flags
from spillgate.server.cli.models import ServeConfig, each_model
from spillgate.server.config import ServerConfig
from spillgate.server.ipc.client import SHUTDOWN_SECONDS

CONFIGS = Path(__file__).parents[2] / "configs"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus and its promtool")


def load(name):
    return next(yaml.safe_load_all((CONFIGS / name).read_text()))


@pytest.mark.parametrize("path", sorted((CONFIGS / "serve").iterdir()), ids=lambda path: path.name)
def test_a_ready_file_is_valid(path):
    assert each_model(flags.parse(ServeConfig, ["--config", str(path)], command="serve"))


SERVERS = "spillgate", "prefill", "decode"


def spec_of(kind, name):
    found = (each for path in (CONFIGS / "kubernetes").iterdir() for each in yaml.safe_load_all(path.read_text()))
    (spec,) = (each["spec"] for each in found if (each["kind"], each["metadata"]["name"]) == (kind, name))
    return spec


@pytest.mark.parametrize("name", SERVERS)
def test_a_pod_keeps_its_cache_reaches_the_store_and_is_scraped_as_the_alerts_expect(name):
    spec = spec_of("StatefulSet", name)
    labels, pod = spec["template"]["metadata"]["labels"], spec["template"]["spec"]
    (container,), (claim,) = pod["containers"], spec["volumeClaimTemplates"]
    assert {"name": claim["metadata"]["name"], "mountPath": "/cache"} in container["volumeMounts"]
    assert pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]

    url = urlsplit(flags.parse(ServerConfig, container["args"], command="serve").kv_store_url)
    (store,) = spec_of("Deployment", url.hostname)["template"]["spec"]["containers"]
    secrets = {f"$({each['name']})": each["valueFrom"] for each in [*container["env"], *store["env"]]}
    assert secrets[url.password] == secrets[store["args"][store["args"].index("--requirepass") + 1]]
    (allowed,) = spec_of("NetworkPolicy", "spillgate-kv")["ingress"][0]["from"]
    assert allowed["podSelector"]["matchLabels"].items() <= labels.items()

    monitor = spec_of("PodMonitor", "spillgate")
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert {"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": 8000} in container["ports"]
    jobs = re.findall(r'job="(\w+)"', (CONFIGS / "prometheus/alerts.yml").read_text())
    assert set(jobs) == {labels[monitor["jobLabel"]]}


def test_the_scaler_names_the_servers():
    assert spec_of(**spec_of("ScaledObject", "spillgate")["scaleTargetRef"])


@pytest.mark.parametrize("name", SERVERS)
def test_a_pod_has_real_flags_real_probes_and_time_to_drain(server, monkeypatch, name):
    pod = spec_of("StatefulSet", name)["template"]["spec"]
    (container,) = pod["containers"]
    config = flags.parse(ServerConfig, container["args"], command="serve")
    if config.kv_transfer_config is not None:
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], "a value from a Secret")
        assert bool(parse_transfer_config(config.kv_transfer_config).peers) == (name == "decode")
    sleep = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > sleep + config.shutdown_timeout + SHUTDOWN_SECONDS
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        assert server.http.get(container[probe]["httpGet"]["path"]).status_code == 200


def test_two_nodes_have_real_flags_find_each_other_and_probe_only_the_first(server):
    spec = spec_of("StatefulSet", "two-nodes")
    (container,), names = spec["template"]["spec"]["containers"], spec_of("Service", spec["serviceName"])
    for number in range(spec["replicas"]):
        words = [word.replace("$(NODE_RANK)", str(number)) for word in container["args"]]
        assert (config := flags.parse(ServeConfig, words, command="serve")).machine == (2, number)
    assert config.layout.size == 2 * container["resources"]["limits"]["nvidia.com/gpu"]
    assert config.master_addr == f"two-nodes-0.{spec['serviceName']}" and names["publishNotReadyAddresses"]

    def probe(name, number, path=None):
        _, _, code, own_path = container[name]["exec"]["command"]
        command = [sys.executable, "-S", "-c", code.replace("8000", str(server.http.base_url.port)), path or own_path]
        return subprocess.run(command, env={"NODE_RANK": str(number)}).returncode

    assert [probe(name, 0) for name in ("startupProbe", "livenessProbe", "readinessProbe")] == [0] * 3
    assert [probe("livenessProbe", number, "/nothing") for number in range(2)] == [1, 0]


def test_the_routers_pod_has_real_flags():
    launcher = pytest.importorskip("vllm_router.launch_router")
    (router,) = spec_of("Deployment", "router")["template"]["spec"]["containers"]
    assert launcher.parse_router_args(router["args"]).vllm_pd_disaggregation


def test_every_metric_that_is_named_exists(server):
    texts = "\n".join(path.read_text() for path in CONFIGS.rglob("*.*"))
    named = set(re.findall(r"(?<!/)\b(?:vllm|spillgate):[a-z]\w+", texts))
    assert len(named) > 20
    assert named <= set(re.findall(r"^[\w:]+", server.http.get("/metrics").text, re.MULTILINE))


@needs_prometheus
def test_promtool_accepts_the_config_and_its_rules():
    result = subprocess.run(["promtool", "check", "config", CONFIGS / "prometheus/prometheus.yml"], capture_output=True)
    assert (result.returncode, b"rules found" in result.stdout) == (0, True), result


@pytest.fixture
def prometheus(server, tmp_path):
    """`prometheus(expression)`: its series, from a real one that scrapes the server."""
    config = load("prometheus/prometheus.yml") | {"global": {"scrape_interval": "500ms"}, "rule_files": []}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def query(expression):
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}, trust_env=False)
        except httpx.ConnectError:
            return []
        assert reply.status_code in (200, 503), (expression, reply.text)
        return reply.json()["data"]["result"] if reply.status_code == 200 else []

    with subprocess.Popen(["prometheus", *options], cwd=tmp_path) as process:
        yield query
        process.kill()


@needs_prometheus
def test_prometheus_evaluates_every_query(server, prometheus):
    wait_until(lambda: prometheus("sum_over_time(up[1m]) > 0"))
    server.ask(prompt="Hello")
    wait_until(lambda: prometheus("rate(vllm:request_generation_tokens_count[1m]) > 0"))

    board = json.loads((CONFIGS / "grafana/spillgate.json").read_text())
    for target in (target for panel in board["panels"] for target in panel.get("targets", [])):
        expression = target["expr"].replace("$model", "tiny").replace("$__rate_interval", "1m")
        assert prometheus(expression.replace('tier!="device"', 'tier="device"')), expression  # it has no other tier
    for rule in load("prometheus/alerts.yml")["groups"][0]["rules"]:
        prometheus(rule["expr"])
    assert not prometheus('up{job="spillgate"} == 0')
    trigger = load("kubernetes/autoscaling.yaml")["spec"]["triggers"][0]["metadata"]["query"]
    assert prometheus(trigger.replace("Qwen/Qwen3-8B", "tiny"))
