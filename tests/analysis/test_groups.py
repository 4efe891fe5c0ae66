from canter.analysis import report


def members(found):
    return {env: {g: list(s) for g, s in groups.items()} for env, groups in found.scores.items()}


def test_options_outside_the_experiment_do_not_split_a_group(write_run, runs):
    write_run(None, seed=0, workers=0, device="cpu", algorithm={"gamma": 1})
    write_run(None, seed=1, workers=4, device="cuda", every=500, algorithm={"gamma": 1.0})
    assert members(report(runs)) == {"A-v0": {"ppo": [0, 1]}}


def test_unlabelled_runs_are_named_by_what_differs(write_run, runs):
    write_run(None, algorithm={"lr": "Linear(0.001, 0.0)"})
    write_run(None, algorithm={"lr": 0.01})
    write_run(None, algorithm={"name": "sac", "tau": 0.005})
    assert set(report(runs).scores["A-v0"]) == {"ppo lr=Linear(0.001, 0.0)", "ppo lr=0.01", "sac"}


def test_presets_do_not_split_an_algorithm_by_env(write_run, runs):
    write_run(None, env="A", algorithm={"lr": 0.1})
    write_run(None, env="B", algorithm={"lr": 0.2}, steps=2000)
    found = report(runs)
    assert members(found) == {"A": {"ppo": [0]}, "B": {"ppo": [0]}}
    assert found.options == []


def test_a_change_is_set_against_each_envs_preset(write_run, runs):
    for env, preset in (("A", 0.1), ("B", 0.2)):
        write_run(None, env=env, algorithm={"lr": preset})
        write_run(None, env=env, algorithm={"lr": 0.5})
    overall = [row["group"] for row in report(runs).table if row["env"] == "all envs"]
    assert overall == ["ppo lr=0.5", "ppo lr=(by env)"]


def test_the_options_that_differ_are_listed(write_run, runs):
    for env, lr in (("A", 0.1), ("B", 0.2)):
        write_run("base", env=env, workers=0, algorithm={"lr": lr, "clip": 0.2})
        write_run("tight", env=env, workers=2, algorithm={"lr": lr, "clip": 0.1})
    assert report(runs).options == [
        {"option": "clip", "envs": ["A", "B"], "values": {"base": "0.2", "tight": "0.1"}}
    ]


def test_an_option_of_one_algorithm_alone_is_no_difference(write_run, runs):
    write_run("a", algorithm={"clip": 0.2})
    write_run("b", algorithm={"name": "sac", "tau": 0.005})
    assert [row["option"] for row in report(runs).options] == ["algorithm"]


def test_a_repeated_seed_counts_once_by_its_longest_run(write_run, runs):
    short = write_run(score=7, until=500)
    write_run(score=100)
    found = report(runs)
    assert found.scores == {"A-v0": {"base": {0: 101}}}
    assert any("same seed" in w and str(short.path) in w for w in found.warnings)


def test_a_label_over_unlike_runs_is_pointed_out(write_run, runs):
    write_run(seed=0)
    write_run(seed=1, algorithm={"lr": 0.5})
    assert any("mixes runs that differ in lr" in warning for warning in report(runs).warnings)


def test_a_label_does_not_swallow_unlabelled_runs(write_run, runs):
    write_run("ppo")
    write_run(None, seed=1)
    assert members(report(runs)) == {"A-v0": {"ppo": [0], "ppo (no label)": [1]}}


def test_other_env_kwargs_make_another_env(write_run, runs):
    write_run(env_kwargs={"g": 5, "size": 1})
    write_run(env_kwargs={"g": 10, "size": 1})
    assert list(report(runs).scores) == ["A-v0 g=5", "A-v0 g=10"]


def test_labels_may_compare_env_kwargs(write_run, runs):
    write_run("base")
    write_run("windy", env_kwargs={"wind": 3})
    found = report(runs)
    assert members(found) == {"A-v0": {"base": [0], "windy": [0]}}
    assert found.options[0]["values"] == {"base": "none", "windy": "3"}
    assert any("differ in env_kwargs.wind" in warning for warning in found.warnings)
