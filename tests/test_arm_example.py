"""The robot example, as a user runs it."""

import csv
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.extras
def test_it_is_preempted_climbs_its_curriculum_and_its_onnx_file_reaches(tmp_path, monkeypatch):
    command = [sys.executable, EXAMPLES / "camera_arm.py", "--steps", "15000", "--out", tmp_path]
    with subprocess.Popen(command) as first:
        metrics = tmp_path / "metrics.csv"
        while first.poll() is None and not (metrics.exists() and "curric" in metrics.read_text()):
            time.sleep(0.05)
        first.send_signal(signal.SIGTERM)
    assert not (tmp_path / "arm.onnx").exists()
    subprocess.run(command, check=True)
    rows = csv.reader(metrics.read_text().splitlines())
    levels = [float(value) for _, name, value in rows if name == "curriculum/difficulty"]
    assert levels == sorted(levels) and levels[-1] > levels[0]

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from camera_arm import Arm

    import canter

    session = onnxruntime.InferenceSession(tmp_path / "arm.onnx")

    def robot(obs):
        seen = {**obs, "offset": 0 * obs["offset"]}
        return session.run(["action"], {key: x[None] for key, x in seen.items()})[0][0]

    still = canter.evaluate(lambda obs: [0, 0], Arm, 100).value("is_success")
    assert canter.evaluate(robot, Arm, 100).value("is_success") > still + 0.4
