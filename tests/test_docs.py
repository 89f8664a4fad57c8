import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    f"{page.name} {number}": code
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL), 1
    )
}


@pytest.mark.filterwarnings("ignore::irlkit.IrlkitWarning")
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name):
    names = {}
    exec(EXAMPLES[name], names)
    assert "irlkit" in names
