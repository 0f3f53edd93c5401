"""Starts the rehearsal: one process for all of its tests, since torch takes seconds to import."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest


@pytest.mark.slow
def test_the_cuda_tests_pass_on_a_pretended_gpu(pytestconfig, tmp_path):
    report = tmp_path / "report.xml"
    options = ["--rehearse", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    places = [f"--basetemp={tmp_path / 'inner'}", f"--junitxml={report}"]
    # Other packages' plugins take time to load, and none is needed.
    variables = {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *places],
        cwd=pytestconfig.rootpath,
        env=os.environ | variables | {"PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "not a GPU run" in done.stdout
    reasons = [skip.get("message") for skip in ElementTree.parse(report).iter("skipped")]
    assert [reason for reason in reasons if not reason.startswith("needs a real GPU")] == []
