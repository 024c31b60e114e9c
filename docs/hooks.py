"""Puts the README and the changelog in the site, whose root is docs/."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}
# The site does not hold the last two.
LINKS = {"](docs/": "](", "](../CHANGELOG.md": "](CHANGELOG.md"}
LINKS |= {
    "[examples/](examples)": "`examples/`",
    "[Apache License 2.0](LICENSE)": "Apache License 2.0",
}


def on_files(files, config):
    for page, name in PAGES.items():
        files.append(File.generated(config, page, content=(ROOT / name).read_text()))
    return files


def on_page_markdown(markdown, **_):
    for old, new in LINKS.items():
        markdown = markdown.replace(old, new)
    return markdown
