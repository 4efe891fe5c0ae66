import copy
import json
import subprocess
import sys

import numpy as np

from canter.tracking import differences, provenance


def test_it_is_json_and_names_the_real_versions():
    found = provenance()
    assert json.loads(json.dumps(found)) == found
    assert found["versions"]["numpy"] == np.__version__
    assert {"canter", "python", "torch", "gymnasium"} <= found["versions"].keys()
    assert found["hardware"]["cores"] >= 1 and found["hardware"]["cpu"]


def test_the_commit_is_that_of_the_script_or_else_of_the_working_folder(tmp_path):
    repo = tmp_path / "repo"
    repo.mkdir()
    code = "import json, canter.tracking; print(json.dumps(canter.tracking.provenance()['git']))\n"
    (repo / "train.py").write_text(code)

    def output(*command, cwd=repo):
        return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout

    assert json.loads(output(sys.executable, "train.py")) is None
    output("git", "init")
    output("git", "add", "train.py")
    author = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    output("git", *author, "commit", "-m", "Train")
    commit = output("git", "rev-parse", "HEAD").strip()
    (repo / "untracked.csv").touch()
    found = json.loads(output(sys.executable, repo / "train.py", cwd=tmp_path))
    assert found == {"commit": commit, "dirty": False}
    (repo / "train.py").write_text("changed")
    assert json.loads(output(sys.executable, "-c", code)) == {"commit": commit, "dirty": True}


def test_only_what_can_change_bits_is_a_difference():
    stored = {
        "versions": {"torch": "2.13.0", "numpy": "2.4.6", "mujoco": "4.2.0"},
        "hardware": {"instruction_set": "avx2", "cores": 2, "release": "6.1"},
        "git": {"commit": "a", "dirty": False},
    }
    current = copy.deepcopy(stored) | {"git": None}
    current["hardware"].update(cores=64, release="6.8")
    current["versions"]["envpool"] = current["versions"].pop("mujoco")
    assert differences(stored, current) == []
    current["versions"]["torch"] = "2.14.0"
    current["hardware"]["instruction_set"] = "avx512f"
    assert differences(stored, current) == [
        "torch was 2.13.0 and is now 2.14.0",
        "the instruction set was avx2 and is now avx512f",
    ]
