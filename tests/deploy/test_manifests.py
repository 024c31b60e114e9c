"""Every manifest, before a real kube-apiserver. Nothing runs its pods."""

import json
import os
import re
import urllib.parse
import urllib.request

import humanfriendly
import pytest
import trustme
import yaml

from deploy import rendering
from deploy.rendering import DEPLOY, run
from feedline_server.cli.main import command as feedline
from programs import etcd_server, program, running
from support import forever, free_ports, wait_until

CHARTS = {
    "default": {},
    "replicas": {
        "existingSecret": "mine",
        "tls": {"secret": "certificate"},
        "coordinator": {
            "replicas": 3,
            "etcd": {"url": "etcds://a,b/x", "tlsSecret": "etcd", "userSecret": "u"},
        },
        "workers": {"dataClaim": "data", "cacheMiB": 2_000_000, "autoscaling": {"enabled": True}},
        "networkPolicy": {"clients": [], "scrapers": []},
        "dashboard": {"enabled": True},
    },
    "gpu": {
        "image": {"pullSecrets": [{"name": "pull"}]},
        "coordinator": {"persistence": {"enabled": True, "storageClass": "fast"}},
        "workers": {
            "gpu": {"enabled": True},
            "dataRoots": ["s3://bucket/a: b", "/more"],
            "volumes": [{"name": "more", "persistentVolumeClaim": {"claimName": "more"}}],
            "volumeMounts": [{"name": "more", "mountPath": "/more"}],
            "allowModules": ["mine"],
            "env": {"FEEDLINE_DISK_CACHE_BYTES": 0},
            "envSecrets": ["s3"],
            "indexClaim": "indexes",
            "podSecurityContext": {"supplementalGroups": [100]},
            "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
            "maxUnavailable": "25%",
        },
        "networkPolicy": {"enabled": False},
        "tls": {"secret": "certificate", "mutual": True},
    },
}
PIPELINE = "version: 1\nsource:\n  text_lines: {path: 's3://bucket/a: b/*.txt'}\n"
INDEXING = {
    "text": {
        "sharedIndex": "s3://bucket/index",
        "index": {"enabled": True, "pipeline": PIPELINE, "parts": 40, "retries": 2},
        "workers": {"serviceAccountName": "default", "dataClaim": "data"},
    },
    "path": {
        **CHARTS["gpu"],
        "sharedIndex": "/indexes/shared",
        "index": {"enabled": True, "pipelinePath": "/more/p.yaml", "parts": 40, "retries": 2},
    },
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The flag that leads kubectl and Helm to it."""
    folder, authority, (port,) = tmp_path_factory.mktemp("cluster"), trustme.CA(), free_ports(1)
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
    (folder / "tokens").write_text("token,tester,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/ca"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": server}],
        "users": [{"name": "u", "user": {"token": "token"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (folder / "config").write_text(json.dumps(config))
    flag = f"--kubeconfig={folder}/config"
    with etcd_server(folder) as (_, etcd):
        files = (
            "tls-cert",
            "tls-private-key",
            "service-account-key",
            "service-account-signing-key",
        )
        command = [program("kube-apiserver", "cluster"), f"--etcd-servers=http://{etcd}"]
        command += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"]
        command += [f"--secure-port={port}", f"--token-auth-file={folder}/tokens"]
        command += ["--endpoint-reconciler-type=none", "--service-account-issuer=tests"]
        with running(command + [f"--{name}-file={folder}/pem" for name in files], folder / "log"):
            make_account = ("kubectl", flag, "create", "serviceaccount", "default")
            wait_until(lambda: run(*make_account).returncode == 0, 120)
            yield flag


@pytest.fixture(params=["job/base", "job/gpu", *CHARTS])
def manifests(request):
    if request.param in CHARTS:
        return rendering.chart(CHARTS[request.param])
    return rendering.job(request.param.removeprefix("job/"))


def apply(cluster, manifests):
    flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
    return run("kubectl", cluster, "apply", *flags, input=yaml.safe_dump_all(manifests))


def pods(manifests):
    return [m["spec"]["template"]["spec"] for m in manifests if m["kind"] in ("Deployment", "Job")]


def test_the_server_accepts_them_and_their_pods(cluster, manifests):
    check_accepted(cluster, manifests)


def check_accepted(cluster, manifests):
    bare = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{n}"}, "spec": spec}
        for n, spec in enumerate(pods(manifests))
    ]
    done = apply(cluster, manifests + bare)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == len(manifests) + len(bare)


def test_the_server_refuses_a_planted_fault(cluster):
    manifests = rendering.job("base")
    del rendering.named(manifests, "Job", "train")["spec"]["template"]["spec"]["initContainers"][0][
        "restartPolicy"
    ]
    assert "startupProbe: Forbidden" in apply(cluster, manifests).stderr


def test_each_flag_exists_and_memory_covers_the_budgets(manifests):
    containers = [c for p in pods(manifests) for c in p.get("initContainers", []) + p["containers"]]
    ours = [each for each in containers if each["image"].startswith("feedline:")]
    assert len(ours) == 2
    for container in ours:
        name, *arguments = container["args"]
        flags = {option.envvar: option.opts[0] for option in feedline.commands[name].params}
        given = dict(argument.split("=", 1) for argument in arguments)
        flags["FEEDLINE_INDEX_DIR"] = "it has no flag"
        given |= {
            flags[e["name"]]: e.get("value")
            for e in container["env"]
            if not e["name"].startswith("POD_")
        }
        assert given.keys() <= set(flags.values())
        if name == "worker":
            sizes = [given["--buffer-bytes"], given.get("--cache-bytes", "0"), "1GiB"]
            sizes += [given["--marks-bytes"], "1GiB"] if given.get("--device") == "cuda" else []
            limit = humanfriendly.parse_size(container["resources"]["limits"]["memory"] + "B")
            assert limit == sum(map(humanfriendly.parse_size, sizes))


def test_both_containers_of_the_gpu_job_claim_one_card():
    pod = rendering.named(rendering.job("gpu"), "Job", "train")["spec"]["template"]["spec"]
    claims = [each["resources"]["claims"] for each in pod["initContainers"] + pod["containers"]]
    assert claims == [[{"name": pod["resourceClaims"][0]["name"]}]] * 2


@pytest.mark.parametrize("variant", ["base", "gpu"])
def test_a_sidecars_restarts_do_not_count_against_the_job(variant):
    # The Job controller sums the containers' restarts only under OnFailure.
    job = rendering.named(rendering.job(variant), "Job", "train")["spec"]
    pod = job["template"]["spec"]
    assert (pod["restartPolicy"], pod["initContainers"][0]["restartPolicy"]) == ("Never", "Always")
    assert job["backoffLimitPerIndex"] > 0


@pytest.mark.parametrize(
    ("workers", "group"),
    [
        ({}, None),
        ({"indexClaim": "indexes"}, 65532),
        ({"indexClaim": "indexes", "podSecurityContext": {"fsGroup": 7}}, 7),
    ],
)
def test_workers_can_write_to_a_new_index_claim(workers, group):
    pool = rendering.named(rendering.chart({"workers": workers}), "Deployment", "pool-worker")
    assert pool["spec"]["template"]["spec"]["securityContext"].get("fsGroup") == group


def index_job(manifests):
    (job,) = (each for each in manifests if each["kind"] == "Job")
    return job


@pytest.mark.parametrize("variant", INDEXING)
def test_the_index_job_reads_as_the_workers_do(cluster, variant):
    check_accepted(cluster, manifests := rendering.chart(values := INDEXING[variant]))
    job = index_job(manifests)["spec"]
    counts = job["completionMode"], job["completions"], job["backoffLimitPerIndex"]
    assert counts == ("Indexed", 40, 2)
    pod = job["template"]["spec"]
    (workers,) = pods([rendering.named(manifests, "Deployment", "pool-worker")])
    (indexer,), (worker,) = pod["containers"], workers["containers"]
    for key in ("serviceAccountName", "securityContext", "tolerations", "imagePullSecrets"):
        assert pod[key] == workers[key]
    for key in ("image", "envFrom", "securityContext"):
        assert indexer[key] == worker[key]
    for ours, theirs, key in ((pod, workers, "volumes"), (indexer, worker, "volumeMounts")):
        kept = [each for each in theirs[key] if each["name"] != "tls"]
        assert [each for each in ours[key] if each["name"] != "pipeline"] == kept
    served = re.compile("POD_|TOKEN|LISTEN|LOG_LEVEL")
    assert indexer["env"] == [each for each in worker["env"] if not served.search(each["name"])]
    assert {"name": "FEEDLINE_SHARED_INDEX", "value": values["sharedIndex"]} in worker["env"]
    assert indexer["args"] == [
        "index",
        values["index"].get("pipelinePath", "/pipeline/pipeline.yaml"),
        "--part=$(JOB_COMPLETION_INDEX)/40",
        f"--shared-index={values['sharedIndex']}",
        "--threads=4",
    ]
    assert indexer["resources"]["limits"].keys() == {"memory"}


INDEX_FLAGS = {option.opts[0] for option in feedline.commands["index"].params}


def test_the_index_jobs_flags_exist():
    (pod,) = pods([index_job(rendering.chart(INDEXING["text"]))])
    assert {each.split("=")[0] for each in pod["containers"][0]["args"][2:]} <= INDEX_FLAGS


def test_an_upgrade_replaces_the_index_job_only_if_it_has_changed(cluster):
    release = "a" * 53  # The longest that Helm takes.

    def upgraded(*flags):
        flags = ("--install", "--namespace=index", "--create-namespace", "--values=-", *flags)
        values = json.dumps(INDEXING["text"])
        done = run("helm", cluster, "upgrade", release, DEPLOY / "chart", *flags, input=values)
        assert done.returncode == 0, done.stderr
        got = run("kubectl", cluster, "get", "jobs,configmaps", "--namespace=index", "-oyaml")
        job = index_job(found := rendering.documents(got)[0]["items"])
        mounted = job["spec"]["template"]["spec"]["volumes"][-1]["configMap"]["name"]
        return job["metadata"]["uid"], rendering.named(found, "ConfigMap", mounted)["data"]

    first, files = upgraded()
    assert files == {"pipeline.yaml": PIPELINE}
    assert upgraded("--set=workers.replicas=5") == (first, files)
    second, files = upgraded("--set=index.pipeline=other")
    assert second != first and files == {"pipeline.yaml": "other"}


def test_an_upgrade_keeps_the_tokens(cluster):
    def tokens(*flags):
        flags = ("--install", "--namespace=kept", "--create-namespace", *flags)
        done = run("helm", cluster, "upgrade", "kept", DEPLOY / "chart", *flags)
        assert done.returncode == 0, done.stderr
        got = run("kubectl", cluster, "get", "secret", "kept-tokens", "--namespace=kept", "-oyaml")
        return rendering.documents(got)[0]["data"]

    first = tokens()
    assert len(set(first.values())) == 3
    assert tokens("--set=workers.replicas=5") == first


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"coordinator": {"replicas": 2}}, "needs coordinator.etcd.url"),
        ({"workers": {"cpus": "500m"}}, "cpus"),
        ({"workers": {"replica": 3}}, "replica"),
        ({"tls": {"mutual": True}}, "needs tls.secret"),
        ({"index": {"enabled": True, "pipeline": "p"}}, "needs sharedIndex"),
        ({"index": {"enabled": True}, "sharedIndex": "gs://b"}, "needs either index.pipeline"),
        ({"index": {"parts": 0}}, "parts"),
        ({"sharedIndex": "/indexes"}, "sharedIndex must be a URL, or a folder"),
    ],
)
def test_wrong_values_are_refused(values, message):
    assert message in rendering.helm_template(values).stderr


def test_the_compose_file_is_valid():
    names = ("DATA", "FEEDLINE_TOKEN", "FEEDLINE_WORKER_TOKEN", "FEEDLINE_ADMIN_TOKEN")
    environment = os.environ | {name: f"/{name}" for name in names}
    done = run("docker-compose", "--file", DEPLOY / "compose.yaml", "config", env=environment)
    for service in rendering.documents(done)[0]["services"].values():
        name, *arguments = service["command"]
        known = {word for o in feedline.commands[name].params for word in (o.envvar, o.opts[0])}
        assert {*service["environment"], *(each.split("=")[0] for each in arguments)} <= known


def test_prometheus_answers_each_query_of_the_dashboard(servers, load, tmp_path):
    scraped, own = (f"127.0.0.1:{port}" for port in free_ports(2))
    batches = forever(load(26, 4, address=servers.serve("--metrics-listen", scraped).address))
    targets = {"job_name": "f", "scrape_interval": "1s", "static_configs": [{"targets": [scraped]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [targets]}))
    panels = json.loads((DEPLOY / "chart/files/dashboard.json").read_text())["panels"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def has_answer(panel):
        next(batches)
        query = {"query": re.sub(r"\$__rate_interval", "1m", panel["targets"][0]["expr"])}
        with opener.open(f"http://{own}/api/v1/query?{urllib.parse.urlencode(query)}") as reply:
            return any(each["value"][1] != "NaN" for each in json.load(reply)["data"]["result"])

    command = [program("prometheus", "cluster"), f"--web.listen-address={own}"]
    with running(command, log := tmp_path / "log", cwd=tmp_path):
        wait_until(lambda: "ready to receive" in log.read_text())
        for panel in panels:
            wait_until(lambda: has_answer(panel))  # noqa: B023
