"""What `exserve` imports late is as easy to find as the rest."""

import subprocess
import sys

from tests.cli.commands import ROOT

FRESH = """
import pickle, sys, exserve
assert set(exserve.__all__) <= set(dir(exserve))
assert exserve.validation.Schema and exserve.config.AppConfig and exserve.request.Message
for each in exserve.ModelConfig(model="m"), exserve.Request(prompt="Hi"):
    assert pickle.loads(pickle.dumps(each)) == each
assert "ray" not in sys.modules
"""


def test_the_late_names_are_listed_and_work():
    subprocess.run([sys.executable, "-c", FRESH], cwd=ROOT, check=True)
