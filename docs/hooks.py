"""MkDocs hooks for the pages that are not written here: the README, the labs and the API reference.

The sources link to one another as files, so that they also read well outside the site.
"""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from mkdocs.structure.files import File
from mkdocs.utils import get_relative_url

import silva_networks as silva

ROOT = Path(__file__).parents[1]
BUILT = ROOT / "build"  # Where `make docs` leaves the labs that it has run.
MODULES = {name: getattr(silva, name).__module__ for name in silva.__all__}


def reference_page(name):
    package = MODULES[name].split(".")[1]
    return f"reference/{'solvers' if package == 'gradients' else package}"


def reference_entry(name):
    """Methods are listed by name, or every attribute that a constructor sets would be shown too."""
    value = getattr(silva, name)
    members = vars(value) if inspect.isclass(value) else {}
    methods = [
        key
        for key, member in members.items()
        if not key.startswith("_") and (inspect.isroutine(member) or isinstance(member, property))
    ]
    return f"::: {MODULES[name]}.{name}\n    options:\n      members: {methods}\n"


def on_files(files, config):
    pages = defaultdict(list)
    for name in sorted(MODULES, key=MODULES.get):
        pages[f"{reference_page(name)}.md"].append(reference_entry(name))
    pages["index.md"] = [(ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")]
    for path, parts in pages.items():
        files.append(File.generated(config, path, content="\n".join(parts)))
    for path in BUILT.glob("labs/**/*.*"):
        files.append(File.generated(config, path.relative_to(BUILT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, config, files):
    markdown = re.sub(r"(\]\([./]*labs/[\w-]+)\.py\)", r"\1.md)", markdown)
    if page.file.src_uri.startswith("labs/"):
        name = page.file.name
        markdown += f"\n\nDownload this lab as a [notebook]({name}.ipynb) or a [script]({name}.py).\n"
    return markdown


def on_page_content(html, page, config, files):
    """Link each public name that stands alone as code, and is not in a link, to its reference."""

    def link(match):
        if (name := match[1]) not in MODULES:
            return match[0]
        url = get_relative_url(f"{reference_page(name)}.html", page.url)
        return f'<a href="{url}#{MODULES[name]}.{name}">{match[0]}</a>'

    return re.sub(r"<code>(\w+)(?:\([^<]*\))?</code>(?![^<]*</a>)", link, html)
