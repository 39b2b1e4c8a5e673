import gymnasium as gym
import pytest
from gymnasium import spaces

from sb3_recurrent.cli import main
from tests.deploy.helpers import VECTOR, MaskedNoise, Noise

TINY = """\
default:
  policy: MlpLstmPolicy
  n_timesteps: 64
  n_envs: 2
  n_steps: 16
  policy_kwargs: dict(lstm_hidden_size=8, net_arch=[])
"""

gym.register("MaskedNoise-v0", MaskedNoise, disable_env_checker=True)
gym.register("NestedNoise-v0", lambda: Noise(spaces.Tuple([VECTOR, spaces.Dict({"a": VECTOR})])), disable_env_checker=True)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds `tiny.yml`. Returns what it printed: to stderr, if it is meant to fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "tiny.yml").write_text(TINY)

    def run(line, *more, exit_code=0):
        capsys.readouterr()
        try:
            actual = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            actual = stop.code
        printed = capsys.readouterr()
        assert actual == exit_code, printed.err
        assert not exit_code or printed.err.count("\n") == 1, printed.err
        return printed.err if exit_code else printed.out

    return run
