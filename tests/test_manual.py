"""The first example of each guide runs as it is written, on the data that the guide names."""

import re
import shlex
import subprocess
import sys

import pytest

from support import ROOT, Server, free_ports

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
# What each one prints.
GUIDES = {
    "classify": r"accuracy (0\.[6-9]|1\.0)",
    "detect": r"(loss \d+\.\d+\n){10}",
    "diffusion": r"\(4, 3, 896, 1152\) \[",
    "yolo": r"(?s)0 \(8, 640, 640, 3\) \d+ boxes.*299 \(8, 640",
    "text": r"\(8, 2048\) \d+",
    "pretrain": r"(?s)9 \(8, 128\).*parquet.*'samples': 60",
    "chat": r"'labels'\] \(4, 1024\)",
    "speech": r"\(\d+, \d+, 80\)",
    "video": r"\(4, 16, 3, 112, 112\)",
    "samplers": r"\[100 +20\] \[[23]\d\d, [23]\d\d\]\n\{\(4, 4\)\}",
    "recordings": r"\(\d+, \d+, 80\) a whistle",
    "team": r"(?s)\(32, 64, 64, 3\).*first-try",
}


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and "UserWarning" not in done.stderr, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", GUIDES)
def test_the_example_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / f"docs/{name}.md").read_text().replace(":7460", f":{free_ports(1)[0]}")
    python(ROOT / "examples/make_data.py", re.search(r"make_data.py (\w+)", page)[1])
    if serving := re.search(r"^feedline (serve .*)", page, re.MULTILINE):
        request.addfinalizer(Server(*shlex.split(serving[1])).start().kill)
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    code = "\n".join(blocks[: 2 if name == "samplers" else 1])
    assert re.search(GUIDES[name], python("-c", code))


def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    for page in PAGES:
        # `make docs` checks the links into the reference, whose anchors have dots.
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                path,
                anchor,
            )


def test_prose_is_wrapped():
    for page in PAGES:
        prose = re.sub(r"```.*?```|^\|[^\n]*", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
        assert not [line for line in prose.splitlines() if len(line) > 100], page
