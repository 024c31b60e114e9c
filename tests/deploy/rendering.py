"""The manifests, as kustomize and Helm make them."""

import json
import subprocess

import yaml

from programs import program
from support import ROOT

DEPLOY = ROOT / "deploy"


def run(name, *arguments, **options):
    command = [program(name, "cluster"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def documents(done):
    assert done.returncode == 0, done.stderr
    return [document for document in yaml.safe_load_all(done.stdout) if document]


def job(variant):
    return documents(run("kubectl", "kustomize", DEPLOY / "job" / variant))


def helm_template(values):
    return run("helm", "template", "pool", DEPLOY / "chart", "--values=-", input=json.dumps(values))


def chart(values):
    return documents(helm_template(values))


def named(manifests, kind, name):
    (found,) = (m for m in manifests if (m["kind"], m["metadata"]["name"]) == (kind, name))
    return found
