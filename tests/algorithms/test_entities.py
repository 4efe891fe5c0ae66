"""Sets of things and graphs, from the env to the stored policy."""

import copy
import json
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import ALL, OFFLINE, QUIET, Bandit, Elsewhere, action_space, small
from set_envs import ROW, THINGS, Depot, Neighbour, Pick, Pickers, TorchPick, Total, entities_of

import canter
from canter import Entities, Linear, UsageError
from canter.cli.main import main
from canter.testing import checks

SLOW = pytest.mark.slow
EAGER = {**QUIET, "compile": False}
FORMS = ("table", "full", "sequence", "stacked", "graph")
SMALL_THINGS = Entities("things", "present", "pick", width=16)


def has_dial(name):
    return not isinstance(action_space(name), spaces.Discrete)


def untrained(name, env, entities, **changes):
    """With weights that make every output differ."""
    with canter.make_envs(env, 1, workers=0, entities=entities) as envs:
        learner = small(name, **changes).build(envs.spec, compile=False)
    with torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        for weight in learner.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return learner


def rule(obs):
    worth = obs["things"][:, 0] * obs["sign"][0]
    return {"pick": np.where(obs["present"], worth, -np.inf).argmax()}


@cache
def depot_policy(name):
    return untrained(name, partial(Depot, dial=name != "rainbow"), Depot.ENTITIES).policy


@pytest.mark.parametrize("name", ["ppo", "rainbow", "sac"])
@settings(max_examples=15)
@given(seed=st.integers(0, 999), rows=st.sampled_from([1, 3, 7]))
def test_permuting_the_rows_permutes_the_action(name, seed, rows):
    """Also those of a sequence, and a graph's nodes and edges, which change nothing."""
    env, rng, policy = (
        Depot(rows, name != "rainbow"),
        np.random.default_rng(seed),
        depot_policy(name),
    )
    obs, order = env.reset(seed=seed)[0], rng.permutation(rows)
    nodes, edges, links = obs["roads"]
    of_nodes, of_edges = rng.permutation(len(nodes)), rng.permutation(len(edges))
    roads = nodes[of_nodes], edges[of_edges], np.argsort(of_nodes)[links[of_edges]]
    jobs = {key: column[order] for key, column in obs["jobs"].items()}
    moved = {
        **obs,
        "jobs": jobs,
        "tools": obs["tools"][::-1],
        "roads": spaces.GraphInstance(*roads),
    }
    before = policy.act(obs, mask=env.legal)
    after = policy.act(moved, mask=env.legal[[0, *(1 + order)]])
    assert [*order, -1][after["job"]] == before["job"] and after["van"] == before["van"]
    assert after.get("dial", 0) == pytest.approx(before.get("dial", 0), abs=1e-4)


@pytest.mark.parametrize("name", ["ppo", "dqn", "iqn", "discretesac", "sac"])
@pytest.mark.parametrize("encoder", ["pooling", "attention"])
def test_absent_rows_change_nothing_whatever_they_hold_and_however_many(name, encoder):
    entities = [Entities("things", "present", "pick", encoder=encoder, layers=2)]
    policy = untrained(name, partial(Pick, dial=has_dial(name)), entities).policy
    things = np.float32([[0.5, 1], [-1, 2], [2, 0], [1, 1]])

    def outputs(rows, present):
        twin = policy.resized(partial(Pick, rows=len(rows), dial=has_dial(name)))
        leaves = twin.as_batch({"things": rows, "present": present, "sign": [1]})[0]
        found = twin.output(leaves)[0][0]
        return found[: len(found) // len(rows) * 4 if name == "iqn" else len(found) - len(rows) + 4]

    padded = np.vstack([things, [[-7, 1e30], [0, 0]]])
    torch.testing.assert_close(outputs(padded, [1] * 4 + [0] * 2), outputs(things, [1] * 4))
    assert not outputs(padded, [1] * 4 + [0, 1]).allclose(outputs(things, [1] * 4))


def test_a_critic_values_a_row_wherever_it_lies():
    learner = untrained("sac", partial(Pick, dial=True), [THINGS])
    things, order, given = torch.randn(1, 4, 2), [2, 0, 3, 1], {"sign": [[1]], "present": [[1] * 4]}

    def q(rows, pick):
        obs = learner.policy.prepare(learner.policy.as_batch({**given, "things": rows})[0])
        return learner.critics(obs, torch.tensor([[0.3, pick]]))

    values = torch.cat([q(things, pick) for pick in order], 1)
    torch.testing.assert_close(torch.cat([q(things[:, order], x) for x in range(4)], 1), values)
    assert len(values[0].unique()) == 4


def test_the_rows_that_are_present_share_their_statistics():
    run = canter.train(small("ppo"), Pick, entities=[THINGS], steps=256, **EAGER)
    moments = run.policy.prepare.leaves[0][1].moments
    assert moments.mean.tolist() == pytest.approx([100, 0], abs=0.15)
    assert moments.variance.tolist() == pytest.approx([100 * (2 + 2 + 20 / 9) / 9, 1], rel=0.2)


PICKERS = [x for x in ALL if x not in OFFLINE and x not in ("td3", "ddpg", "mappo", "vdn", "qmix")]


@pytest.mark.parametrize(
    "name", [x if x == "ppo" else pytest.param(x, marks=SLOW) for x in PICKERS]
)
def test_every_algorithm_learns_to_pick_and_does_so_among_more_rows(name):
    dial, options = has_dial(name), small(name, lr=Linear(1e-2, 0), gamma=0.1)
    steps = 3000 if options.family == "on_policy" else 500
    if dial:
        options, steps = small(name, lr=Linear(3e-3, 0), gamma=0.1, hidden=(32, 32)), 1000
    env = {"env": Pick, "env_kwargs": {"dial": dial}}
    run = canter.train(options, **env, entities=[SMALL_THINGS], steps=steps, **EAGER)
    for rows in (4, 8):
        score = canter.evaluate(run.policy, Pick, 30, env_kwargs={"rows": rows, "dial": dial})
        assert score.mean > 1.7 + 1.4 * dial  # chance gives under 0.75 for the picks


@pytest.mark.parametrize("name", ["bc", pytest.param("cql", marks=SLOW)])
def test_a_rule_is_cloned_from_a_stored_dataset(name, tmp_path):
    canter.record(rule, Pick, steps=300, entities=[THINGS], out=tmp_path / "data")
    options = small(name, lr=Linear(1e-2, 0), **({} if name == "bc" else {"gamma": 0.1}))
    run = canter.train(options, data=tmp_path / "data", steps=150, **EAGER)
    assert canter.evaluate(run.policy, partial(Pick, rows=6), 30).mean > 1.7


def test_a_dataset_without_entities_is_given_them_for_training():
    data = canter.record(rule, Pick, steps=300)
    run = canter.train(small("bc", lr=1e-2), data=data, entities=[SMALL_THINGS], steps=150, **EAGER)
    assert canter.evaluate(run.policy, partial(Pick, rows=6), 30).mean > 1.7


@pytest.mark.parametrize("form", ["table", "graph"])
def test_a_datasets_entities_hold_where_an_env_is_given_too(form, tmp_path):
    env, data = partial(Pick, form), tmp_path / "data"
    canter.record(untrained("ppo", env, entities_of(form)).policy, env, steps=9, out=data)
    again = partial(canter.train, small("bc"), env, data=data, steps=2, if_exists="resume", **EAGER)
    for _ in range(2):
        assert again(out=tmp_path / "run").policy.spec.entities == tuple(entities_of(form))


def test_a_run_says_where_a_last_action_is_taken_for_a_row(notices):
    env = showing(spaces.Sequence(ROW, stack=True), NODES, spaces.Discrete(4))
    for rows, count in (3, 0), (None, 1):
        entities = [Entities(picked_by="action", max_rows=rows)]
        policy = canter.train(small("ppo"), env, entities=entities, steps=8, **EAGER).policy
        assert sum("give max_rows" in line for line in notices) == count
        if rows:
            with pytest.raises(UsageError, match="have other numbers"):
                policy.act(np.zeros((4, 2)))


def test_a_table_of_one_row_leaves_no_choice_to_depend_on():
    policy = untrained("ppo", TorchPick, [THINGS]).policy
    assert set(canter.evaluate(policy, partial(TorchPick, 1), 3).lengths) == {3}


@pytest.mark.parametrize(
    "name", ["ppo", pytest.param("sac", marks=SLOW), pytest.param("td3", marks=SLOW)]
)
def test_a_sequence_needs_no_argument(name):
    options = small(name, lr=Linear(1e-3, 0), hidden=(32, 32))
    run = canter.train(options, Total, steps=1500 if name == "ppo" else 1000, **EAGER)
    for count, level in ((1, -50), (3, 50), (100, -50)):  # more than there is room for
        assert run.policy.act(np.full((count, 1), level))[0] == pytest.approx(level / 100, abs=0.3)


def test_messages_carry_an_edges_features_and_its_direction():
    entities = [Entities(picked_by="action", max_edges=3, width=8, layers=1)]
    run = canter.train(small("dqn"), Neighbour, entities=entities, steps=400, **EAGER)
    assert canter.evaluate(run.policy, Neighbour, 30).mean == 1


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_is_stored_and_acts_on_more_rows(form, tmp_path):
    env, more = partial(Pick, form), Pick(form, 9)
    run = canter.train(small("ppo"), env, entities=entities_of(form), steps=64, **EAGER)
    run.policy.save(tmp_path / "policy.safetensors")
    policy = canter.load(tmp_path / "policy.safetensors")
    score = canter.evaluate(policy, partial(Pick, form, 9), 5, deterministic=False)
    assert score.lengths.tolist() == [2] * 5
    score = canter.evaluate(policy, partial(Pick, form, 9), 5)
    by_hand = canter.evaluate(lambda obs: run.policy.act(obs), more, 5)
    assert by_hand.returns.tolist() == score.returns.tolist()
    assert canter.check_env(env, entities=entities_of(form)).ok


@pytest.mark.parametrize("slots", [3, 6])
def test_a_mask_tells_how_many_rows_an_env_with_a_sequence_has_room_for(slots):
    """The last value picks no row, so its number differs from env to env."""
    env = showing(spaces.Sequence(ROW, stack=True), NODES, spaces.Discrete(5))
    policy = untrained("ppo", env, [Entities(picked_by="action", max_rows=4)]).policy
    for only in (1, slots):
        assert policy.act(NODES, mask=np.arange(slots + 1) == only) == only


def test_a_function_sees_what_the_env_gave():
    seen = []

    def wait(obs, mask):
        seen.append((copy.deepcopy(obs), mask.copy()))
        return {"job": -1, "van": 0}

    canter.evaluate(wait, Depot, seeds=[3])
    env = Depot()
    np.testing.assert_equal(seen[0], (env.reset(seed=3)[0], env.legal))


@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, pytest.param(None, marks=SLOW)])
def test_vector_envs_and_workers_give_what_single_envs_do(vector):
    def steps(env, **settings):
        with canter.make_envs(env, 2, entities=Depot.ENTITIES, **settings) as envs:
            wait = np.full(2, -1), np.zeros(2, int)
            return [copy.deepcopy((envs.step(wait).next_mask, envs.obs, envs.mask)) for _ in "ab"]

    other = steps(vector([Depot] * 2)) if vector else steps(Depot, workers=2)
    np.testing.assert_equal(other, steps(Depot, workers=0))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=SLOW)])
@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_an_env_in_pytorch_gets_only_legal_pairs_of_present_rows(name, compile):
    steps = (3000 if name == "ppo" else 600) if compile else 128
    given = {**QUIET, "compile": compile, "steps": steps, "entities": [SMALL_THINGS]}
    run = canter.train(small(name, gamma=0.1), TorchPick, **given)
    assert {length for _, length in run.metrics["train/length"]} == {3}
    score = canter.evaluate(run.policy, partial(TorchPick, 7), 30)
    assert set(score.lengths) == {3} and score.mean > 2.2 * compile


@pytest.mark.parametrize("name", ["mappo", *(pytest.param(x, marks=SLOW) for x in ("qmix", "dqn"))])
@pytest.mark.parametrize("form", ["table", "graph"])
def test_agents_pick_among_entities(name, form):
    given = {"entities": entities_of(form), "agent_id": name != "dqn", "steps": 96}
    run = canter.train(small(name), partial(Pickers, form), **given, **EAGER)
    assert set(canter.evaluate(run.policy, partial(Pickers, form, 6), 3).lengths) == {2}
    env = Pickers(form, 6)
    env.step({name: run.policy.act(obs, agent=name) for name, obs in env.reset(seed=0)[0].items()})


@pytest.mark.parametrize(
    "check",
    [
        checks.traces_to_the_bits_of_eager,
        pytest.param(checks.resumes_exactly, marks=SLOW),
        pytest.param(checks.compiles_and_resumes_in_a_new_process, marks=SLOW),
    ],
)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ppo", {"memory": "gru"}),
        pytest.param("dqn", {}, marks=SLOW),
        pytest.param("sac", {"batch_size": 8}, marks=SLOW),
    ],
)
def test_the_contract_holds_with_everything_at_once(name, options, check, libraries):
    kwargs = {"dial": name != "dqn"}
    inputs = {"env": "set_envs:Depot", "env_kwargs": kwargs, "entities": Depot.ENTITIES}
    checks.Check(check, Elsewhere(name, inputs, **options))()
    assert not any(libraries)


@pytest.mark.parametrize(
    "suffix", [pytest.param(".pt2", marks=SLOW), pytest.param(".onnx", marks=pytest.mark.extras)]
)
@pytest.mark.parametrize(
    "name", ["ppo", pytest.param("rainbow", marks=SLOW), pytest.param("sac", marks=SLOW)]
)
def test_an_exported_policy_acts_alike_on_padded_arrays(name, suffix, tmp_path):
    env = Depot(5, name != "rainbow")
    policy = depot_policy(name).resized(env)
    policy.export(tmp_path / f"policy{suffix}")
    episodes = [(env.reset(seed=seed)[0], env.legal) for seed in range(6)]
    leaves = [
        np.stack(x) for x in zip(*(policy.spec.obs.flatten(x) for x, _ in episodes), strict=True)
    ]
    masks = np.stack([mask for _, mask in episodes])
    if suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        names = [x.name for x in session.get_inputs()]
        (jobs,) = session.run(["action.job"], dict(zip(names, [*leaves, masks], strict=True)))
    else:
        obs = policy.spec.obs.unflatten([torch.tensor(x) for x in leaves])
        module = torch.export.load(tmp_path / "policy.pt2").module()
        jobs = module(obs, torch.tensor(masks))["job"]
    assert jobs.tolist() == [depot_policy(name).act(x, mask=mask)["job"] for x, mask in episodes]


def test_init_takes_the_entities_to_an_env_with_more_rows():
    first = canter.train(small("ppo"), Pick, entities=[THINGS], steps=64, **EAGER)
    options, env = small("ppo", lr=0, normalize_obs=True), partial(Pick, rows=7)
    second = canter.train(options, env, init=first, steps=64, **EAGER)
    weights = [dict(run.policy.network.named_parameters()) for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_from_the_shell(tmp_path, capsys):
    words = "--entities things present=present picked_by=pick --steps 64 --rollout-steps 64"
    quick = ["--no-compile", "--eval-episodes", "2", "--workers", "0", "--out", str(tmp_path)]
    assert main(["train", "ppo", "set_envs:Pick", *words.split(), *quick]) == 0
    assert canter.load(tmp_path).spec.entities == (THINGS,)
    assert canter.resume(tmp_path, steps=128).steps == 128
    capsys.readouterr()
    more = ["--env-kwargs", "rows=9", "--episodes", "3", "--json"]
    assert main(["eval", str(tmp_path), *more]) == 0
    played = json.loads(capsys.readouterr().out)
    assert played["mean"] == canter.evaluate(canter.load(tmp_path), Pick(rows=9), 3).mean
    assert main(["check", "set_envs:Pick", *words.split()[:4]]) == 0
    assert "rows that are present" in capsys.readouterr().out


def showing(space, obs, actions=None):
    return Bandit(actions or spaces.Discrete(2), lambda *_: 0, space, [obs])


GRAPH, NODES = spaces.Graph(ROW, None), np.zeros((2, 2), np.float32)
FLAGGED = spaces.Dict(things=spaces.Box(0, 1, (2, 2)), present=spaces.MultiBinary(2))


@pytest.mark.parametrize(
    ("env", "settings", "remedy"),
    [
        (Pick(), {"entities": ["thing"]}, "Did you mean 'things'"),
        (Pick(), {"entities": [Entities("things", "presnt")]}, "Did you mean 'present'"),
        (Pick(), {"entities": [Entities("things", "sign")]}, "one flag for each row"),
        (Pick(), {"entities": [Entities("things", picked_by="job")]}, "picked_by of Entities"),
        (Pick(), {"entities": ["things", "picked=pick"]}, "Did you mean 'picked_by'"),
        (Pick(), {"entities": [THINGS, THINGS]}, "twice"),
        (Pick(), {"entities": [Entities("obs")]}, "no table"),
        (Pick(), {"entities": [Entities("things", max_rows=3)]}, "for a Sequence or a Graph"),
        (Pick(), {"entities": [THINGS], "frame_stack": 2}, "use memory="),
        (Pick("stacked"), {"frame_stack": 2}, "use memory="),
        (Total(), {"entities": [Entities(picked_by="action")]}, "needs a discrete action"),
        (Pick("stacked"), {"entities": [Entities("things", max_rows=1)]}, r"max_rows=\.\.\."),
        (
            Pick("stacked"),
            {"entities": [Entities("things", None, "pick", max_rows=5)]},
            "only 4 values",
        ),
        (showing(GRAPH, (NODES, None, [[1, 2]])), {}, "Count them from 0"),
        (showing(GRAPH, (NODES[:, :1], None, None)), {}, "Make the two agree"),
        (showing(GRAPH, (NODES, None, [[0, 1, 1], [1, 0, 1]])), {}, r"Give \[edges, 2\]"),
        (showing(GRAPH, 3), {}, "no Graph"),
        (
            showing(FLAGGED, {"things": NODES, "present": [0, 0]}),
            {"entities": [Entities("things", "present", "action")]},
            "no legal action among the rows that are present",
        ),
    ],
)
def test_what_cannot_be_is_refused_with_the_remedy(env, settings, remedy):
    with pytest.raises(canter.CanterError, match=remedy):
        canter.train(small("ppo"), env, steps=64, n_envs=1, **settings, **EAGER)


def test_networks_that_could_not_pick_or_resize_are_refused():
    for changes, remedy in [
        ({"actor_keys": ["sign"]}, "Add it to actor_keys"),
        ({"memory": "gru", "memory_inputs": "action"}, "Take action out"),
    ]:
        with pytest.raises(UsageError, match=remedy):
            untrained("ppo", Pick, [THINGS], **changes)
    with pytest.raises(UsageError, match="trained with"):
        canter.evaluate(untrained("ppo", Pick, ()).policy, Pick(rows=5), 1)
