import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from canter.analysis import report

pytestmark = pytest.mark.extras


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else "", data))


def open_in_chromium(page, profile):
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    assert browser, "this test needs Chromium on PATH"
    command = [
        *(browser, "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
        *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
        f"--user-data-dir={profile}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        *("--dump-dom", page.as_uri()),
    ]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return Document(done.stdout)


def test_chromium_sees_the_figures_and_the_labels_as_text(
    awkward, awkward_labels, write_baseline, tmp_path
):
    write_baseline("<b>$rule_$", [1, 2], env="<i>A$_$")
    page = report(awkward, resamples=100).save(tmp_path / "report.html")
    document = open_in_chromium(page, tmp_path / "profile")
    assert document.tags.count("svg") == 10
    assert not {"b", "i", "script", "link", "img", "iframe"} & set(document.tags)
    assert all(link.startswith("#") for link in document.links)
    # In the table after the group's dot, as a heading of the options, and in the figures.
    for tag in ("span", "th", "text"):
        assert {text for after, text in document.texts if after == tag} >= set(awkward_labels)
    assert any(text.startswith("Too few seeds") for _, text in document.texts)


def test_notices_stay_text_and_an_untrained_run_is_named(write_run, runs, tmp_path):
    notice = "<script>alert(1)</script> & <b>more</b>"
    write_run(until=1000, status="untrained", held_out=True, record={"notices": [notice]})
    document = Document(report(runs).save(tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "b"} & set(document.tags)
    assert any(text.endswith(notice) for _, text in document.texts)
    assert ("td", "untrained") in document.texts


def test_a_page_without_scores_still_lists_the_runs(write_run, runs, tmp_path):
    folder = write_run(until=0, every=0)
    document = Document(report(runs).save(tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "svg" not in document.tags
    assert {("td", str(folder.path)), ("td", "left out")} <= set(document.texts)
