"""The worked case of docs/debugging.md fails, and is diagnosed, as the page says."""

import re

from ranks import SOURCE, python, script


def test_the_worked_case():
    page = (SOURCE / "docs/debugging.md").read_text()
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```$", page)
    assert script(3, code, status=1).stderr.count("MismatchError") == 3
    finding = python("-m", "tutti", "diagnose", "dumps", status=1).stdout.split("\n\n", 1)[1]
    assert "In the minority" in finding and finding in page
