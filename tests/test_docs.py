import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_quick_start_trains_an_agent_that_remembers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "index.md").read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out == "20 of 20 right\n"
