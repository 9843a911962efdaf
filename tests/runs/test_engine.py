"""The traced, batched, compiled and captured steps equal the eager one."""

import pytest
import torch

from minmax import Lanczos, solve
from minmax.engine import graph
from minmax.engine.stepper import CompileWarning, Stepper, has_compiler
from minmax.experiments import get_variants
from minmax.game import Game, Player
from minmax.keys import Key
from minmax.methods.baselines import GDA
from minmax.runs.loop import Loop
from minmax.runs.spec import apply_overrides

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
requires_compiler = pytest.mark.skipif(not has_compiler(), reason="needs a C++ compiler")
SHAPES = {"mnist": (40, 785), "cesp-gan": (40, 784), "cifar": (8, 32, 32, 3)}


def train_runs(experiment, variant_name, engine, seeds=(0,), device="cpu", loop=None, **settings):
    config = apply_overrides(get_variants(experiment)[variant_name], {"steps": 3, "batch": 16} | settings)
    if experiment in SHAPES:
        data = (256 * Key(0).uniform(*SHAPES[experiment], like=torch.empty(0))).to(torch.uint8)
    else:
        data = config.load().rows
    loop = loop or Loop(config, data.to(device), engine)
    runs = [loop.start_run(seed) for seed in seeds]
    starts = [run.state for run in runs]
    list(loop.advance_runs(list(seeds), runs, observe=False))
    return loop, starts, runs


def assert_runs_match(actual, expected):
    for run, start, reference in zip(actual[2], *expected[1:], strict=True):
        assert run.results["status"] == "finished"
        assert run.results["calls"] == reference.results["calls"]
        assert run.results["metrics"] == reference.results["metrics"]
        values = reference.results["opening"]["values"]
        assert run.results["opening"]["values"] == pytest.approx(values, rel=2e-3, abs=1e-6)
        for new, expected_weights, old in zip(run.state[:2], reference.state[:2], start[:2], strict=True):
            # Adam turns rounding in a gradient near zero into a whole step, for a few weights.
            assert (new.cpu() - expected_weights).norm() <= 0.03 * (expected_weights - old).norm()


CASES = [
    ("mixture", "released", {"k": 2, "steps": 6}),
    ("mixture", "stated", {"k": 2, "steps": 6}),
    ("mixture", "omd", {}),
    ("mixture", "unrolled", {"k": 2}),
    ("mnist", "annealed", {}),
    ("cesp-gan", "cesp", {}),
    ("cifar", "omd", {"batch": 4, "bfloat16": False, "steps": 1}),
]


@pytest.mark.parametrize(("experiment", "variant_name", "settings"), CASES)
def test_traced_step_equals_eager(experiment, variant_name, settings):
    assert_runs_match(
        train_runs(experiment, variant_name, "traced", **settings),
        train_runs(experiment, variant_name, "eager", **settings),
    )


@pytest.mark.parametrize(("experiment", "variant_name", "settings"), [CASES[0], *CASES[4:]])
def test_batched_seed_matches_single_run(experiment, variant_name, settings):
    _, _, batched = train_runs(experiment, variant_name, "traced", (3, 7), **settings)
    for seed, run in zip((3, 7), batched, strict=True):
        assert_runs_match(
            (None, None, [run]), train_runs(experiment, variant_name, "eager", (seed,), **settings)
        )


@requires_compiler
def test_compiled_step_equals_eager():
    settings = {"k": 2, "steps": 6}
    assert_runs_match(
        train_runs("mixture", "released", "compiled", **settings),
        train_runs("mixture", "released", "eager", **settings),
    )


def test_compilation_failure_falls_back_on_traced(monkeypatch):
    monkeypatch.setattr(graph, "compile_graph", lambda *_: 1 / 0)
    with pytest.warns(CompileWarning, match="division by zero"):
        actual = train_runs("mixture", "gda", "compiled")
    assert actual[0].engine == "traced"
    assert_runs_match(actual, train_runs("mixture", "gda", "eager"))


@requires_cuda
@pytest.mark.parametrize("engine", ["traced", "compiled"])
@pytest.mark.parametrize(("experiment", "variant_name", "settings"), CASES)
def test_cuda_graph_equals_eager_on_the_cpu(experiment, variant_name, settings, engine):
    seeds = (0, 1)
    loop, *_ = train_runs(experiment, variant_name, engine, [seed + 5 for seed in seeds], "cuda", **settings)
    replayed = train_runs(experiment, variant_name, engine, seeds, "cuda", loop, **settings)
    assert_runs_match(replayed, train_runs(experiment, variant_name, "eager", seeds, **settings))


@requires_cuda
@pytest.mark.parametrize("variant_name", ["released", "omd"])
def test_cuda_shard_matches_single_and_eager_runs(variant_name):
    settings = {"batch": 64, "steps": 30}  # the paper's batch, in bfloat16, for which cuDNN has other kernels
    _, _, batched = train_runs("cifar", variant_name, "compiled", (0, 1, 2), "cuda", **settings)
    _, _, (single,) = train_runs("cifar", variant_name, "compiled", (1,), "cuda", **settings)
    _, _, (eager,) = train_runs("cifar", variant_name, "eager", (1,), "cuda", **settings)
    assert torch.equal(batched[1].state.x, single.state.x)
    for part in "values", "moves":
        assert single.results["opening"][part] == pytest.approx(eager.results["opening"][part], rel=0.05)


@requires_cuda
def test_cuda_step_does_not_synchronize():
    loop, *_ = train_runs("mixture", "released", "traced", (0, 1), "cuda")
    stepper = loop._steppers[2]
    torch.cuda.set_sync_debug_mode("error")
    try:
        stepper.run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stepper.get_state().t.tolist() == [4, 4]


def test_reused_graph_is_bitwise_identical(monkeypatch):
    loop, _, (first,) = train_runs("mixture", "gda", "traced", (1,))
    monkeypatch.setattr(graph, "trace_step", None)
    _, _, (other,) = train_runs("mixture", "gda", "traced", (2,), loop=loop)
    _, _, (repeated,) = train_runs("mixture", "gda", "traced", (1,), loop=loop)
    assert torch.equal(repeated.state.x, first.state.x)
    assert not torch.equal(other.state.x, first.state.x)


def test_samples_are_identical_across_engines():
    def create_game(_):  # one step of size 1 writes the draw into x
        return Game(
            lambda x, y, key: -x[0] @ key.uniform(50, like=x[0]) + y[0], Player([(50,)]), Player([()])
        )

    def sample_uniform(engine, keys):
        state = GDA(1.0).init(torch.zeros(50), torch.zeros(1))
        state = state._replace(**{n: torch.stack([getattr(state, n)] * len(keys)) for n in "xyt"})
        stepper = Stepper(GDA(1.0), create_game, torch.empty(0), state, torch.tensor(keys), engine)
        stepper.run_step()
        return stepper.get_state().x

    single = sample_uniform("eager", [7])[0]
    assert single.std() > 0.2
    assert torch.equal(sample_uniform("traced", [7])[0], single)
    assert torch.equal(sample_uniform("traced", [1, 7, 9])[1], single)


@pytest.mark.parametrize("engine", ["traced", "compiled"])
@pytest.mark.parametrize(
    ("f", "lr"),
    [(lambda x, y: x * y if x > 0 else -x * y, 0.5), (lambda x, y: x * y, lambda t: 0.5 / (1 + t))],
    ids=["control-flow", "schedule"],
)
def test_tracing_failure_falls_back_on_eager(f, lr, engine):
    def create_game(_):
        return Game(lambda x, y, key: f(*x, *y), Player([()]), Player([()]))

    starts, method = torch.tensor([[1.0], [-2.0]]), GDA(lr)
    state = method.init(starts, starts)._replace(t=torch.zeros(2, dtype=torch.int64))
    with pytest.warns(CompileWarning, match="Tracing failed .*using the eager engine"):
        stepper = Stepper(method, create_game, torch.empty(0), state, torch.arange(2), engine)
    for _ in range(3):
        stepper.run_step()
    assert stepper.engine == "eager"
    assert stepper.get_state().x[:, 0].tolist() == [
        solve(f, start, start, method, 3).x for start in starts[:, 0]
    ]


def test_tracing_eliminates_common_subexpressions():
    H = torch.diag(torch.arange(1.0, 31))

    def find_min_eigenvalue(w, start):
        return [
            Lanczos(products=3).find_min_eigenpair(lambda v: (w @ w) @ v, start, Key(0), eager=False).value
        ]

    module = graph.trace_step(find_min_eigenvalue, [H, torch.ones(30)])
    matrix_products = [
        n
        for n in module.graph.nodes
        if n.target is torch.ops.aten.mm.default and n.args[0].op == "placeholder"
    ]
    assert len(matrix_products) == 1


def test_constants_and_identities_are_folded():
    def compute_gradient(x):
        leaf = x.detach().requires_grad_()
        return [*torch.autograd.grad((leaf**2 * 3).sum(), leaf), torch.ones_like(x)[:, None] * x]

    x = torch.tensor([1.0, -2.0])
    module = graph.fold_constants(graph.trace_step(compute_gradient, [x]))
    assert [out.tolist() for out in module(x + 1)] == [[12, -6], [[2, -1], [2, -1]]]
    assert sum(node.op == "call_function" for node in module.graph.nodes) == 3


def test_noise_from_the_global_generator_is_not_folded():
    module = graph.fold_constants(
        graph.trace_step(lambda x: [torch.rand_like(x.new_zeros(9))], [torch.ones(1)])
    )
    assert not torch.equal(module(torch.ones(1))[0], module(torch.ones(1))[0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("shape", [(20, 30, 40), (400, 50, 10), (20, 2, 40), (20, 30, 1), (2, 30, 40)])
def test_matmul_rewrites_match_default(shape, fused):
    m, k, n = shape
    a, b, bias = torch.randn(k, m).T, torch.randn(k, n), torch.randn(n)

    def compute_products(a, b, bias):
        return [a @ b, torch.addmm(bias, a, b)]

    fast = graph.trace_step(compute_products, [a, b, bias], graph.get_cpu_matmul_rewrites(fused))
    torch.testing.assert_close(fast(a, b, bias), compute_products(a, b, bias), atol=1e-4, rtol=1e-4)
