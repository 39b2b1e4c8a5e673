import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor, load_results

from sb3_recurrent.analysis import plot_learning_curves
from sb3_recurrent.analysis.logs import read_episodes


def logged(folder, returns, tail=""):
    """A `Monitor` file of episodes of 10 steps."""
    folder.mkdir()
    rows = "".join(f"{value},10,{index}\n" for index, value in enumerate(returns))
    (folder / "0.monitor.csv").write_text(f'#{{"t_start": 0}}\nr,l,t\n{rows}{tail}')
    return folder


def test_runs_are_smoothed_then_averaged_within_a_band(tmp_path):
    seeds = [logged(tmp_path / "a", [0, 2, 4, 6]), logged(tmp_path / "b", [10, 10, 10, 30], tail="99")]
    figure = plot_learning_curves({"one": {"both": seeds}, "two": {"a": seeds[:1]}}, tmp_path / "curves.png", window=2)
    left, right = figure.axes
    x, y = left.lines[0].get_data()
    # Over two episodes, the runs are 0, 1, 3, 5 and 10, 10, 10, 20.
    np.testing.assert_allclose(np.interp([10, 20, 30, 40], x, y), [5, 5.5, 6.5, 12.5])
    band = left.collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 40, 1]) == {5, 20}
    assert (left.lines[0].get_label(), right.get_title(), right.lines[0].get_ydata()[-1]) == ("both (2 runs)", "two", 5)
    assert (tmp_path / "curves.png").is_file()


def test_a_curve_ends_with_its_shortest_run_and_says_so(tmp_path):
    seeds = [logged(tmp_path / "short", [1, 1]), logged(tmp_path / "long", [3] * 9)]
    with pytest.warns(UserWarning, match="short"):
        line = plot_learning_curves({"": {"": seeds}}, x_axis="episodes").axes[0].lines[0]
    assert line.get_xdata()[-1] == 2


def test_evaluations(tmp_path):
    np.savez(tmp_path / "evaluations.npz", timesteps=[100, 200], results=[[1, 3], [5, 9]])
    x, y = plot_learning_curves({"": {"": [tmp_path]}}, evaluations=True).axes[0].lines[0].get_data()
    assert (x[0], y[0], x[-1], y[-1]) == (100, 2, 200, 7)


def test_titles_labels_and_folders_are_text(tmp_path):
    run, labels = logged(tmp_path / "arch[64]", [1, 2]), ["fee_$1_$2", "_base", "", r"$\nonsense$"]
    (panel,) = plot_learning_curves({"$_$": {label: [run] for label in labels}}, tmp_path / "curves.png").axes
    assert [text.get_text() for text in panel.get_legend().get_texts()] == labels


def test_a_reference_is_a_labelled_line_that_the_axis_makes_room_for(tmp_path):
    runs = {title: {"agent": [logged(tmp_path / title, [1, 2])]} for title in "ab"}
    for panel in plot_learning_curves(runs, reference={"base stock": -46_000, "best": 9.5}).axes:
        assert [list(line.get_ydata()) for line in panel.lines[1:]] == [[-46_000] * 2, [9.5] * 2]
        assert [text.get_text() for text in panel.get_legend().get_texts()] == ["agent", "base stock (-46,000)", "best (9.5)"]
        assert panel.get_ylim()[0] < -46_000 and panel.get_ylim()[1] > 9.5
    assert plot_learning_curves(runs, reference=0).axes[0].lines[1].get_label() == "reference (0)"
    with pytest.raises(ValueError, match="`reference` must be a finite number"):
        plot_learning_curves(runs, reference=np.nan)


@pytest.mark.filterwarnings("error::UserWarning")  # matplotlib warns when its layout fails.
@pytest.mark.parametrize(("n_panels", "n_curves", "label"), [(1, 25, "short"), (1, 2, "W" * 150), (4, 3, "long words " * 12)])
def test_a_legend_covers_no_panel_and_stays_in_the_image(tmp_path, n_panels, n_curves, label):
    run = logged(tmp_path / "run", [1, 2])
    figure = plot_learning_curves({str(row): {f"{label} {i}": [run] for i in range(n_curves)} for row in range(n_panels)})
    figure.draw_without_rendering()
    legends = [panel.get_legend().get_window_extent() for panel in figure.axes]
    for legend in legends:
        assert all(figure.bbox.contains(*corner) for corner in legend.corners())
        assert legend.count_overlaps(legends) == 1 and not legend.count_overlaps([panel.bbox for panel in figure.axes])
    assert all(min(panel.bbox.size) > 2.5 * figure.dpi for panel in figure.axes)
    assert len({(line.get_color(), line.get_linestyle()) for line in figure.axes[0].lines}) == n_curves


@pytest.mark.parametrize("name", ["", "0", "monitor.csv", "my.monitor.csv"])
def test_every_name_that_monitor_gives_its_file_is_found(tmp_path, name):
    with Monitor(gym.make("CartPole-v1", max_episode_steps=3), str(tmp_path / name)) as env:
        env.reset(seed=0)
        for _ in range(3):
            env.step(0)
    assert read_episodes(tmp_path).values.tolist() == [3]  # CartPole pays 1 a step.


def test_monitor_files_are_merged_as_sb3_does_however_they_were_saved(tmp_path):
    run = logged(tmp_path / "run", [1, 2, 3])
    second = '#{"t_start": 0.5}\nr,l,t,note\n7,20,0,\n8,30,1,\n'
    (run / "1.monitor.csv").write_text(second)
    expected = load_results(str(run))
    (run / "1.monitor.csv").write_bytes(second.replace("\n", "\r\r\n").encode("utf-8-sig"))
    (run / "2.monitor.csv").touch()
    (run / "._0.monitor.csv").write_bytes(b"\0\5\26")
    np.testing.assert_allclose(read_episodes(run), expected[["t", "l", "r"]].T)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("r,l,t\n1,10,0\n", "line 1"),
        ('#{"t_start": 0}\nr;l;t\n1;10;0\n', "line 2.*commas"),
        ('#{"t_start": 0}\nr,l,t\n1,5,10,0\n1,10,1\n', "line 3 has 4 values"),
        ('#{"t_start": 0}\nr,l,t\n1,10,0\n"1,5",10,1\n', "line 4 should hold numbers"),
    ],
)
def test_a_monitor_file_that_cannot_be_read_is_named(tmp_path, content, message):
    run = logged(tmp_path / "run", [1])
    (run / "1.monitor.csv").write_text(content)
    with pytest.raises(ValueError, match=rf"1\.monitor\.csv cannot be read: {message}"):
        plot_learning_curves({"": {"": [run]}})


@pytest.mark.parametrize(("name", "size"), [("evaluations.npz", 0), ("evaluations.npz", 200), ("n_ranks.txt", 0)])
def test_a_truncated_log_is_named(tmp_path, name, size):
    run = logged(tmp_path / "run", [1])
    np.savez(run / "evaluations.npz", timesteps=[1], results=[[1.0]])
    (run / name).write_bytes((run / "evaluations.npz").read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        plot_learning_curves({"": {"": [run]}}, evaluations=name == "evaluations.npz")


def test_missing_data_is_named(tmp_path):
    for folder, options, message in [
        (tmp_path, {}, "holds no `\\*monitor.csv`"),
        (tmp_path, {"evaluations": True}, "never evaluated"),
        (logged(tmp_path / "empty", []), {}, "No episode has ended"),
        (logged(tmp_path / "plain", [1]), {"y_axis": "success"}, "info_keywords"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot_learning_curves({"": {"": [folder]}}, **options)
    with pytest.raises(TypeError, match="must look like"):
        plot_learning_curves({"label": [tmp_path]})
