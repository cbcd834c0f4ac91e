"""The models in test/models hold, and each fails without any one of its safeguards."""

import re
import shutil
from pathlib import Path

import pytest

MODELS = Path(__file__).resolve().parent.parent / "models"
CASES = [
    (model.stem, safeguard)
    for model in sorted(MODELS.glob("*.pml"))
    for safeguard in ["NOTHING", *re.findall(r"Safeguards: ([\w ]*)", model.read_text())[0].split()]
]
FAULTS = {"doorbell": "invalid end state", "agreement": "assertion violated"}


@pytest.mark.parametrize(("model", "removed"), CASES)
def test_a_model_needs_its_safeguards(shell, model, removed):
    if not shutil.which("spin"):
        pytest.skip("spin is not installed")
    shell.run("spin", f"-DNO_{removed}", "-a", MODELS / f"{model}.pml")
    shell.run(
        "cc", f"-O{int(removed == 'NOTHING')}", "-DSAFETY", "-DNOBOUNDCHECK", "pan.c", "-o", "pan"
    )
    # An agreement whose messages never come is given up, and so may end anywhere.
    report = shell.run("./pan", "-w22", *(["-E"] if model == "agreement" else [])).stdout
    if removed == "NOTHING":
        assert "errors: 0" in report and not re.search("not completed|depth too small", report)
    else:
        assert f"pan:1: {FAULTS[model]}" in report
