import io
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from canter.analysis import report
from canter.core.errors import UsageError

pytestmark = pytest.mark.extras

KINDS = (
    "curves",
    "seeds",
    "training",
    "time",
    "diagnostics",
    "intervals",
    "improvement",
    "profiles",
)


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


def test_single_seeds_training_curves_and_a_baselines_level(write_run, write_baseline, runs):
    write_run(score=100, seed=0)
    write_run(score=200, seed=1)
    write_baseline("rule", [6, 8])
    found = report(runs)
    ends = {
        kind: [line.get_ydata()[-1] for line in found.plot(kind).axes[0].lines]
        for kind in ("curves", "seeds", "training", "diagnostics")
    }
    assert ends == {
        "curves": [150, 7],
        "seeds": [100, 200, 7],
        "training": [145],
        "diagnostics": [100],
    }


@pytest.mark.parametrize("kind", ["curves", "seeds", "training"])
def test_each_of_many_curves_that_coincide_is_seen(write_run, runs, kind):
    from matplotlib.colors import to_rgb
    from matplotlib.image import imread

    for label in "abcdefg":
        write_run(label, 0)
    figure = report(runs).plot(kind)
    colours = [to_rgb(line.get_color()) for line in figure.axes[0].lines]
    figure.legends[0].remove()
    pixels = imread(io.BytesIO(figure._repr_png_()))[..., :3]
    assert all((abs(pixels - colour).max(axis=-1) < 0.01).sum() > 30 for colour in colours)


def test_curves_that_only_meet_have_no_markers(write_run, runs):
    write_run("a", 100)
    write_run("b", -100)
    (axes,) = report(runs).plot("seeds").axes
    assert not axes.collections


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("until", [0, 250])
@pytest.mark.parametrize("every", [0, 250])
def test_a_run_that_has_barely_begun_can_be_drawn(write_run, runs, tmp_path, until, every):
    write_run(until=until, every=every)
    for kind in (*KINDS, "varied", "baselines"):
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
