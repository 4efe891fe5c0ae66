"""The site. Its source is the project's folder, so the README's links hold in both."""

import re
import shutil
from pathlib import Path

project = html_title = "Canter"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*.md"]
myst_heading_anchors = 3
nitpicky = True

html_theme = "furo"
html_copy_source = html_show_copyright = html_use_index = False


def add_navigation(app, name, source):
    """Each row of the README's table of pages is a section of the sidebar."""
    if name == root_doc:
        table = source[0].partition("## Manual")[2]
        for caption, cell in re.findall(r"^\| ([^|]+) \|(.*)", table, re.M):
            if pages := "\n".join(re.findall(r"\]\((docs/[\w-]+|CHANGELOG)\.md\)", cell)):
                source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
