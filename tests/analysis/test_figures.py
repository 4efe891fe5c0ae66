import subprocess
import sys
from xml.etree import ElementTree

import pytest

from canter.analysis import report
from canter.core.errors import UsageError

pytestmark = pytest.mark.extras

KINDS = ("curves", "time", "intervals", "improvement", "profiles")


@pytest.mark.parametrize("kind", KINDS)
def test_labels_stay_text(awkward, awkward_labels, tmp_path, kind):
    found = report(awkward, baseline="_hidden", resamples=100)
    drawing = ElementTree.parse(found.save(tmp_path / "figure.svg", kind))
    texts = {element.text for element in drawing.findall(".//{*}text")}
    if kind == "improvement":
        texts = {text.replace("P(better than _hidden)", "_hidden") for text in texts}
    assert texts >= set(awkward_labels)


def test_the_figure_draws_the_curve(write_run, runs):
    from matplotlib.figure import Figure

    write_run()
    figure = report(runs).plot()
    assert isinstance(figure, Figure)
    assert figure.axes[0].lines[0].get_ydata().tolist() == [0, 25, 50, 75, 100]
    with pytest.raises(UsageError, match="Did you mean 'profiles'"):
        report(runs).plot("profile")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("until", [0, 250])
@pytest.mark.parametrize("every", [0, 250])
def test_a_run_that_has_barely_begun_can_be_drawn(write_run, runs, tmp_path, until, every):
    write_run(until=until, every=every)
    for kind in KINDS:
        assert report(runs).save(tmp_path / "f.png", kind).read_bytes().startswith(b"\x89PNG")


def test_drawing_repeats_and_leaves_no_global_state(write_run, tmp_path):
    write_run()
    script = """
import sys, matplotlib
from canter.analysis import report
before = matplotlib.rcParams["svg.fonttype"]
first, second = (report("runs").save(name).read_bytes() for name in ("a.html", "b.html"))
after = matplotlib.rcParams["svg.fonttype"]
print(first == second, after == before, "matplotlib.pyplot" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.split() == [b"True", b"True", b"False"], done.stderr
