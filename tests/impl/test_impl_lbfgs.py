"""L-BFGS: agreement with torch, every format, values that are not finite, and saved state."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from impl_support import DTYPES, normal, snapshot

from truestep.core.errors import UsageError
from truestep.impl import optim
from truestep.impl.numbers import QUAD, quads

SEARCHES = [None, "strong_wolfe"]
WOLFE = {"line_search_fn": "strong_wolfe"}


def exact(value):
    return Fraction(*value.as_integer_ratio())


def rosenbrock(v, a=1):
    x, y = v
    valley = y - x * x
    return (a - x) * (a - x) + 100 * valley * valley, [2 * (x - a) - 400 * x * valley, 200 * valley]


def closure_of(function, x, visited=None):
    def closure():
        if visited is not None:
            visited.append(x.copy())
        loss, grad = function(x)
        return loss, [np.array(grad, x.dtype)]

    return closure


def torch_run(function, start, steps=1, **options):
    x, visited = np.array(start), []
    tensor, closure = torch.from_numpy(x), closure_of(function, x, visited)
    opt = torch.optim.LBFGS([tensor], **options)

    def with_grad():
        loss, (grad,) = closure()
        tensor.grad = torch.from_numpy(grad)
        return torch.tensor(loss)

    for _ in range(steps):
        opt.step(with_grad)
    return x, visited, opt.state[tensor]


def our_run(function, start, steps=1, dtype="float64", **options):
    x, visited = np.array(start).astype(dtype), []
    opt = optim.LBFGS([x], **options)
    for _ in range(steps):
        opt.step(closure_of(function, x, visited))
    return x, visited, opt


@pytest.mark.parametrize("start", [[-1.2, 1.0], [0.0, 0.0], [2.0, -3.0], [-3.0, 4.0]])
def test_rosenbrock_takes_no_more_evaluations_than_in_torch(start):
    x, visited, opt = our_run(rosenbrock, start, max_iter=200, **WOLFE)
    assert x == pytest.approx([1, 1], abs=1e-4)
    assert len(visited) <= 1.1 * len(torch_run(rosenbrock, start, max_iter=200, **WOLFE)[1])
    assert opt.state_dict()["state"]["func_evals"] == len(visited)


def bumpy(x):
    scales = np.arange(1, x.size + 1)
    return np.sum(scales * x * x / 2 + np.sin(3 * x)), scales * x + 3 * np.cos(3 * x)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("lr", [0.01, 1.0, 8.0])
@pytest.mark.parametrize("seed", range(3))
def test_every_trial_and_the_state_agree_with_torch(search, lr, seed):
    options = {"lr": lr, "max_iter": 3, "max_eval": 99, "history_size": 2, "line_search_fn": search}
    x, visited, opt = our_run(bumpy, normal(seed, 5, "float64"), 2, **options)
    expected, trials, theirs = torch_run(bumpy, normal(seed, 5, "float64"), 2, **options)
    np.testing.assert_allclose([*visited, x], [*trials, expected], rtol=1e-6)
    state = opt.state_dict()["state"]
    for name in theirs.keys() - {"al"}:
        value = theirs[name]
        value = (
            [each.numpy() for each in value]
            if isinstance(value, list)
            else np.asarray(value.numpy() if torch.is_tensor(value) else value)
        )
        np.testing.assert_allclose(state[name], value, rtol=1e-5, err_msg=name)


def test_binary128_reaches_the_minimiser():
    (third,) = quads([Fraction(1, 3)])
    options = {"max_iter": 200, "tolerance_grad": 1e-32, "tolerance_change": 0, **WOLFE}
    for start in ([-1.2, 1.0], [0.0, 0.0], [2.0, -3.0]):
        x, visited, opt = our_run(lambda v: rosenbrock(v, third), start, dtype=QUAD, **options)
        assert abs(exact(x[0]) - Fraction(1, 3)) + abs(exact(x[1]) - Fraction(1, 9)) < 1e-30
        assert opt.stop_reason == "tolerance_grad"
        assert len(visited) < 100


def test_binary128_keeps_options_and_state_out_of_doubles():
    x, _, opt = our_run(lambda x: (x[0], [1]), [0.0], dtype=QUAD, lr="1/10", max_iter=1)
    assert x == quads([Fraction(-1, 10)])
    twin = optim.LBFGS([x.copy()])
    twin.load_state_dict(opt.state_dict())
    assert twin.lr == Fraction(1, 10)
    assert twin.state_dict()["state"]["t"] == -x[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_several_strided_parameters_in_each_format(dtype):
    a, b, idle = np.zeros((2, 3), dtype).T, np.zeros((), dtype), np.ones(2, dtype)
    target = np.arange(6).reshape(3, 2)

    def closure():
        da, db = a.astype(float) - target, 4 * (b.astype(float) - 2)
        return np.sum(da * da) / 2 + db * db / 8, [da.astype(dtype), db.astype(dtype), None]

    opt = optim.LBFGS([a, b, idle], **WOLFE)
    assert opt.step(closure) == 35.5
    np.testing.assert_allclose([*a.flat, b, *idle], [*range(6), 2, 1, 1], atol=1e-3)
    assert opt.state_dict()["state"]["d"].dtype == ("float64" if dtype == "float64" else "float32")


def test_a_small_budget_still_makes_progress():
    x, _, opt = our_run(lambda x: (8 * x[0] ** 2, 16 * x), [1 / 8], max_iter=1, **WOLFE)
    assert (x, opt.stop_reason) == (0, "tolerance_grad")


def test_float32_products_do_not_overflow():
    def steep(x):
        return 1e25 * float(x[0]) ** 2, 2e25 * x

    x, _, _ = our_run(steep, [3.0], dtype="float32", **WOLFE)
    assert abs(x[0]) < 1e-5


def walled(loss, slope):
    return lambda x: (x[0] ** 2, 2 * x) if x[0] > -0.125 else (loss, [slope])


WALLS = [walled(np.nan, 0), walled(np.inf, 0), walled(-np.inf, 0), walled(-1, np.nan)]


@pytest.mark.parametrize("function", WALLS)
def test_the_search_steps_back_from_what_is_not_finite(function):
    x, visited, _ = our_run(function, [1.0], lr=100, **WOLFE)
    assert visited[1] == -99
    assert abs(x[0]) < 1e-9


@pytest.mark.parametrize("function", WALLS)
@pytest.mark.parametrize(("max_iter", "steps"), [(5, 1), (1, 2)])
def test_without_the_search_such_a_point_is_given_up(function, max_iter, steps):
    x, _, opt = our_run(function, [1.0], steps, lr=2, max_iter=max_iter)
    assert (x, opt.stop_reason) == (1, "not_finite")
    opt.lr = 0.5
    opt.step(closure_of(function, x))
    assert x == 0


def test_a_start_that_the_user_chose_is_not_undone():
    x, _, opt = our_run(WALLS[0], [1.0], lr=0.25, max_iter=1)
    x[0] = -5
    assert np.isnan(opt.step(closure_of(WALLS[0], x)))
    assert (x, opt.stop_reason) == (-5, "not_finite")


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("max_iter", [1, 3])
def test_parameters_never_overflow(search, max_iter):
    options = {"lr": 1e5, "max_iter": max_iter, "line_search_fn": search}
    x, visited, _ = our_run(lambda x: (x[0], [1]), [0.0], dtype="float16", **options)
    assert np.isfinite([x, *visited]).all()


STOPS = {
    "max_iter": (rosenbrock, {"max_iter": 2, "max_eval": 99, **WOLFE}),
    "max_eval": (rosenbrock, {"max_eval": 3, **WOLFE}),
    "tolerance_grad": (rosenbrock, {"tolerance_grad": 1e3}),
    "tolerance_change": (rosenbrock, {"lr": 1e-12}),
    "no_descent": (rosenbrock, {"tolerance_change": 1e9}),
    "line_search": (lambda x: (x[0], [-1, 0]), WOLFE),  # the gradient has the wrong sign
}


@pytest.mark.parametrize("reason", STOPS)
def test_it_says_why_it_stopped(reason):
    function, options = STOPS[reason]
    assert our_run(function, [-1.2, 1.0], **options)[2].stop_reason == reason


def test_the_search_has_25_trials_after_its_first():
    x, visited, _ = our_run(lambda x: (-x[0], [-1]), [0.0], max_iter=1, **WOLFE)
    assert (len(visited), x) == (27, visited[-1])


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("failing", range(6))
def test_a_closure_that_raises_leaves_a_completed_iteration(search, failing):
    options = {"max_eval": 99, "line_search_fn": search}
    x, visited = normal(0, 5, "float64"), []
    opt, closure = optim.LBFGS([x], **options), closure_of(bumpy, x, visited)
    with pytest.raises(ZeroDivisionError):
        opt.step(lambda: closure() if len(visited) < failing else 1 / 0)
    done = opt.state_dict()["state"]["n_iter"]
    expected = our_run(bumpy, normal(0, 5, "float64"), min(done, 1), max_iter=done or 1, **options)
    assert np.array_equal(x, expected[0])
    assert opt.stop_reason is None
    opt.param_groups[0]["max_iter"] = 1
    opt.step(closure)
    expected = our_run(bumpy, normal(0, 5, "float64"), max_iter=done + 1, **options)
    assert np.array_equal(x, expected[0])


def test_one_generator_is_threaded_through_the_evaluations():
    x, drawn = np.array([-1.2, 1.0]), []

    def closure(generator):
        drawn.append(generator.random())
        return closure_of(rosenbrock, x)()

    optim.LBFGS([x], **WOLFE).step(closure, np.random.default_rng(1))
    assert len(drawn) > 20
    assert drawn == np.random.default_rng(1).random(len(drawn)).tolist()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_resumed_run_continues_exactly(dtype, search, steps):
    x, _, first = our_run(bumpy, normal(0, 5), steps, dtype, max_iter=2, line_search_fn=search)
    y = x.copy()
    second = optim.LBFGS([y])
    second.load_state_dict(first.state_dict())
    first.step(closure_of(bumpy, x))
    second.step(closure_of(bumpy, y))
    assert snapshot(second) == snapshot(first)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("n_iter", -1, "must be an integer"),
        ("d", None, "must be a NumPy array"),
        ("d", np.zeros(3), "has shape"),
        ("d", np.zeros(2, QUAD), "has dtype"),
        ("t", np.nan, "not finite"),
        ("H_diag", [1], "must be a number"),
        ("ro", [], "differ in length"),
        ("old_dirs", None, "must be a list"),
        ("rho", [], "did you mean 'ro'"),
    ],
)
def test_a_damaged_state_is_refused_whole(name, value, message):
    _, _, opt = our_run(rosenbrock, [-1.2, 1.0], **WOLFE)
    saved = opt.state_dict()
    saved["state"][name] = value
    opt.lr = 0.5
    before = snapshot(opt)
    with pytest.raises(UsageError, match=message):
        opt.load_state_dict(saved)
    assert snapshot(opt) == before


def test_bad_calls():
    x = np.ones(2)
    opt = optim.LBFGS([x])
    before = snapshot(opt)
    calls = {
        "through a closure": lambda: opt.step([x]),
        "must return": lambda: opt.step(lambda: 1.0),
        "the loss must be a number": lambda: opt.step(lambda: (x, [x])),
        "gradient 0 has shape": lambda: opt.step(lambda: (1, [x[:1]])),
        "one group": lambda: optim.LBFGS([{"params": [x]}, {"params": [x.copy()]}]),
        "cannot be mixed": lambda: optim.LBFGS([x, x.astype(QUAD)]),
        "history_size must be at least 1": lambda: optim.LBFGS([x], history_size=0),
        "strong_wolfe": lambda: optim.LBFGS([x], line_search_fn="wolfe"),
    }
    for message, call in calls.items():
        with pytest.raises(UsageError, match=message):
            call()
    assert snapshot(opt) == before
