import dataclasses
import functools
import subprocess
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from support import ATTENTION, plain_attention

from whiffletree.engine.kernels import attention_xla
from whiffletree.engine.kernels.attention_types import PLAIN, Scoring
from whiffletree.engine.kernels.block_sparsity import live_pairs
from whiffletree.engine.kernels.tree_attention import (
    TILE,
    AttentionPath,
    attention_path,
    tree_attention,
)
from whiffletree.engine.model.layers.attention import attention_kernels
from whiffletree.engine.parallel.mesh import AXES

Attend = Callable[[Array, Array, Array, Array], Array]
TOLERANCE = {jnp.float32: 3e-5, jnp.bfloat16: 3e-2}  # for the worst token


def make_mesh(
    shape: tuple[int, int, int] = (1, 1, 1), backend: str | None = "cpu", sequence: int = 1
) -> Mesh:
    sizes = (*shape[:2], 1, sequence, shape[2])
    return Mesh(np.array(jax.devices(backend)[: np.prod(sizes)]).reshape(sizes), AXES)


def attention(path: AttentionPath, mesh: Mesh | None = None) -> Attend:
    return functools.partial(tree_attention, mesh=mesh or make_mesh(), path=path)


def dense(q: Array, k: Array, v: Array, subtree_end: Array) -> Array:
    key = jnp.arange(q.shape[1])
    query = key[:, None]
    mask = (key <= query) & (query < subtree_end[:, None, None])
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(q, k, v, mask=mask)


def ancestry(subtree_end: Array) -> tuple[Array, Array]:
    """Which keys each query sees with no window, and each token's depth."""
    key = np.arange(subtree_end.shape[1])
    visible = (key <= key[:, None]) & (key[:, None] < subtree_end[:, None])
    return visible, visible.sum(2) - 1


def with_options(path: AttentionPath | None, scoring: Scoring, mesh: Mesh | None = None) -> Any:
    """With no path, dense attention. The sinks are taken from q, so dq checks their gradient."""

    def attend(q: Array, k: Array, v: Array, subtree_end: Array) -> Array:
        sinks = q[0, 0, :, 0].astype(jnp.float32) + 2
        if path is None:
            wide = (x.astype(jnp.float32) for x in (q, k, v))
            return plain_attention(*wide, *ancestry(subtree_end), scoring, sinks).astype(q.dtype)
        return attention(path, mesh)(q, k, v, subtree_end, scoring=scoring, sinks=sinks)

    return with_gradients(attend)


def with_gradients(attend: Attend) -> Any:
    def run(q: Array, k: Array, v: Array, d_out: Array, subtree_end: Array) -> tuple[Array, ...]:
        out, pull_back = jax.vjp(lambda q, k, v: attend(q, k, v, subtree_end), q, k, v)
        return out, *pull_back(d_out)

    return jax.jit(run)


def random_forests(tokens: int, fork_rate: float, *, packs: int = 1, padding: int = 0) -> Array:
    rng = np.random.default_rng(0)
    subtree_end = np.tile(np.arange(1, tokens + 1, dtype=np.int32), (packs, 1))
    for end in subtree_end:
        ancestors: list[int] = []
        for i in range(tokens - padding):
            if ancestors and rng.random() < fork_rate:
                depth = rng.integers(len(ancestors)) if rng.random() < 0.8 else 0
                del ancestors[depth:]
            ancestors.append(i)
            end[ancestors] = i + 1
    return jnp.asarray(subtree_end)


def operands(
    tokens: int,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 16,
    dtype: DTypeLike = jnp.float32,
    packs: int = 1,
) -> list[Array]:
    """q, k, v and the output's cotangent."""
    rng = np.random.default_rng(1)
    return [
        jnp.asarray(rng.normal(size=(packs, tokens, count, dim)), dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    ]


def assert_close(got: Sequence[Array], want: Sequence[Array], tolerance: float) -> None:
    """Token by token, so that one wrong row cannot hide in an average."""
    for name, ours, theirs in zip(("out", "dq", "dk", "dv"), got, want, strict=True):
        a, b = (np.asarray(x, np.float32).reshape(*x.shape[:2], -1) for x in (ours, theirs))
        error, size = np.linalg.norm(a - b, axis=-1), np.linalg.norm(b, axis=-1)
        assert (error / (size + size.mean())).max() < tolerance, name


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [(9, 3, 64, jnp.float32), (2, 2, 24, jnp.float32), (4, 1, 32, jnp.bfloat16)],
)
def test_output_and_gradients_equal_dense_attention(
    heads: int, kv_heads: int, dim: int, dtype: Any
) -> None:
    inputs = operands(4 * TILE, heads, kv_heads, dim, dtype)
    ours, reference = with_gradients(attention("xla")), with_gradients(dense)
    for fork_rate, padding in [(0, 0), (0, TILE - 1), (0.01, 0), (0.05, TILE + 9), (0.9, 3)]:
        subtree_end = random_forests(4 * TILE, fork_rate, padding=padding)
        got = ours(*inputs, subtree_end)
        want = reference(*(x.astype(jnp.float32) for x in inputs), subtree_end)
        assert all(x.dtype == dtype for x in got)
        assert_close(got, want, TOLERANCE[dtype])


@pytest.mark.parametrize("path", ["xla", pytest.param("tpu", marks=pytest.mark.slow)])
def test_a_window_sinks_and_a_cap_equal_dense_attention(path: AttentionPath) -> None:
    scoring, inputs = Scoring(window=150, scale=0.4, cap=3.0), operands(9 * TILE, 2, 1)
    ours, reference = with_options(path, scoring), with_options(None, scoring)
    for fork_rate, padding in [(0, 0), (0.003, 20), (0.9, 3)]:
        subtree_end = random_forests(9 * TILE, fork_rate, padding=padding)
        want = reference(*inputs, subtree_end)
        assert_close(ours(*inputs, subtree_end), want, TOLERANCE[jnp.float32])


@pytest.mark.parametrize("window", [None, 1, 9, 40])
def test_exactly_the_pairs_of_blocks_with_a_visible_key_are_live(window: int | None) -> None:
    subtree_end = np.asarray(random_forests(512, 0.02, packs=16, padding=11))
    visible, depth = ancestry(subtree_end)
    visible &= depth[:, :, None] - depth[:, None] < (window or 512)
    found = jax.jit(jax.vmap(lambda ends: live_pairs(ends.reshape(64, 8), window)))(subtree_end)
    np.testing.assert_array_equal(found, visible.reshape(16, 64, 8, 64, 8).any((2, 4)))


def test_the_larger_blocks_of_accelerators_give_the_same_result() -> None:
    inputs = *operands(1024), random_forests(1024, 0.004, padding=20)

    def attend(q: Array, k: Array, v: Array, subtree_end: Array) -> Array:
        blocks = attention_xla.blocks_of(512, None, subtree_end)
        return attention_xla.attend(PLAIN, q, k, v, blocks)[0]

    ours = with_gradients(jax.vmap(attend))
    assert_close(ours(*inputs), with_gradients(dense)(*inputs), TOLERANCE[jnp.float32])


def test_a_mesh_gives_the_same_result_without_communication() -> None:
    inputs = *operands(3 * TILE, packs=4), random_forests(3 * TILE, 0.01, packs=4, padding=20)
    compiled = with_gradients(attention("xla", make_mesh((2, 2, 2)))).lower(*inputs).compile()
    assert_close(compiled(*inputs), with_gradients(dense)(*inputs), TOLERANCE[jnp.float32])
    for collective in ("all-gather", "all-reduce", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()


@pytest.mark.parametrize(
    ("path", "shape", "sequence", "heads", "kv_heads"),
    [("xla", (2, 1, 2), 2, 8, 4), ("xla", (1, 1, 1), 3, 6, 2), ("tpu", (1, 1, 2), 4, 8, 2)],
)
def test_tokens_spread_over_the_sequence_axis_give_the_same_result(
    path: AttentionPath, shape: tuple[int, int, int], sequence: int, heads: int, kv_heads: int
) -> None:
    tokens, packs = 6 * TILE, shape[0]
    subtree_end = random_forests(tokens, 0.005, packs=packs, padding=20)
    inputs = *operands(tokens, heads, kv_heads, packs=packs), subtree_end
    attend = attention(path, make_mesh(shape, sequence=sequence))
    compiled = with_gradients(attend).lower(*inputs).compile()
    got = compiled(*inputs)
    assert_close(got, with_gradients(dense)(*inputs), TOLERANCE[jnp.float32])
    assert got[0].addressable_shards[0].data.shape[1] == tokens // sequence
    assert "all-gather" not in compiled.as_text()


def test_scores_too_large_to_exponentiate_are_handled() -> None:
    q, k, v, d_out = operands(2 * TILE)
    inputs = q * 50, k, v, d_out, random_forests(2 * TILE, 0.01)
    assert_close(with_gradients(attention("xla"))(*inputs), with_gradients(dense)(*inputs), 1e-3)


def test_blocks_that_see_nothing_of_each_other_are_never_multiplied() -> None:
    # Masking a visited pair would not stop these: zero times NaN is NaN.
    poisoned = [x.at[:, :TILE].set(jnp.nan) for x in operands(2 * TILE)]
    two_chains = jnp.repeat(jnp.array([[TILE, 2 * TILE]]), TILE, axis=1)
    for result in with_gradients(attention("xla"))(*poisoned, two_chains):
        assert np.isfinite(result[:, TILE:]).all()


def test_blocks_outside_a_window_are_never_multiplied() -> None:
    poisoned = [x.at[:, :TILE].set(jnp.nan) for x in operands(4 * TILE)]
    attend = functools.partial(attention("xla"), scoring=Scoring(window=TILE + 1))
    for result in with_gradients(attend)(*poisoned, random_forests(4 * TILE, 0)):
        assert np.isfinite(result[:, 2 * TILE :]).all()


def test_memory_is_far_below_that_of_one_square_mask() -> None:
    tokens = 32768
    inputs = jax.eval_shape(lambda: [jnp.zeros((1, tokens, 1, 16))] * 4)
    subtree_end = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
    compiled = with_gradients(attention("xla")).lower(*inputs, subtree_end).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 32


def test_a_new_tree_does_not_recompile(caplog: pytest.LogCaptureFixture) -> None:
    run, inputs = with_gradients(attention("xla")), operands(2 * TILE)

    def compiles(subtree_end: Array) -> bool:
        caplog.clear()
        with jax.log_compiles():
            run(*inputs, subtree_end)
        return "Compiling" in caplog.text

    assert compiles(random_forests(2 * TILE, 0))
    assert not compiles(random_forests(2 * TILE, 0.1, padding=TILE))


@pytest.mark.parametrize(
    ("path", "marker", "per_forward"),
    [("xla", "stablehlo.while", 2), ("hopper", "custom_call @mosaic_gpu", 1)],
)
def test_saving_attention_by_name_spares_a_second_forward_pass(
    path: AttentionPath, marker: str, per_forward: int
) -> None:
    attend = attention(path, make_mesh((2, 2, 2)))
    q, k, v, _ = operands(TILE, dim=64, dtype=jnp.bfloat16, packs=4)
    subtree_end = random_forests(TILE, 0.1, packs=4)

    def count_when_saving(*names: str) -> int:
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        layer = jax.checkpoint(lambda x, _: (attend(x, k, v, subtree_end) ** 2, ()), policy=policy)
        gradient = jax.jit(jax.grad(lambda q: jax.lax.scan(layer, q, length=2)[0].sum()))
        text: str = gradient.trace(q).lower(lowering_platforms=("cuda",)).as_text()
        return text.count(marker)

    assert count_when_saving() - count_when_saving("attention") == per_forward


@pytest.mark.parametrize(
    ("mesh_shape", "tokens", "heads", "kv_heads", "message"),
    [
        ((2, 1, 1), TILE, 4, 2, "one pack per device"),
        ((1, 1, 1), 100, 4, 2, "not a multiple of 128"),
        ((1, 1, 1), TILE, 3, 2, "cannot share 2 key heads"),
        ((1, 1, 2), TILE, 6, 3, "tensor=2 does not divide 3 key heads"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(
    mesh_shape: tuple[int, int, int], tokens: int, heads: int, kv_heads: int, message: str
) -> None:
    q, k, v, _ = operands(tokens, heads, kv_heads)
    with pytest.raises(ValueError, match=message):
        attention("xla", make_mesh(mesh_shape))(q, k, v, random_forests(tokens, 0))


@pytest.mark.parametrize(
    ("capability", "head_dim", "dtype", "path"),
    [
        ("9.0", 64, jnp.bfloat16, "hopper"),
        ("9.0", 128, jnp.bfloat16, "hopper"),
        ("9.0", 256, jnp.bfloat16, "hopper"),
        ("9.0", 512, jnp.bfloat16, "xla"),
        ("9.0", 96, jnp.bfloat16, "xla"),
        ("9.0", 128, jnp.float32, "xla"),
        ("8.0", 128, jnp.bfloat16, "xla"),
        ("10.0", 128, jnp.bfloat16, "xla"),
    ],
)
def test_the_hopper_kernel_is_chosen_only_where_it_runs(
    capability: str, head_dim: int, dtype: DTypeLike, path: AttentionPath
) -> None:
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability)
    mesh = cast(Mesh, SimpleNamespace(devices=np.array([gpu])))
    assert attention_path(mesh, head_dim, dtype) == path


def test_a_tpu_takes_its_kernel_and_a_cpu_the_xla_path() -> None:
    mesh = cast(Mesh, SimpleNamespace(devices=np.array([SimpleNamespace(platform="tpu")])))
    assert attention_path(mesh, 128, jnp.bfloat16) == "tpu"
    assert attention_path(make_mesh(), 128, jnp.bfloat16) == "xla"


def test_a_run_says_which_heads_are_too_wide_for_the_kernel() -> None:
    mesh = cast(Mesh, SimpleNamespace(devices=np.array([SimpleNamespace(platform="tpu")])))
    layers = [dataclasses.replace(ATTENTION, head_dim=size) for size in (512, 256, 128)]
    assert attention_kernels(layers[1:], mesh, jnp.bfloat16) == "tpu"
    said = attention_kernels(layers[:2], mesh, jnp.bfloat16)
    assert said == "tpu (heads of 256) + xla (heads of 512)"


def test_importing_attention_does_not_load_mosaic() -> None:
    program = "import sys, whiffletree.engine.kernels.tree_attention; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "whiffletree.engine.kernels.attention_xla" in modules
    assert "jax.experimental.pallas.mosaic_gpu" not in modules


@pytest.mark.parametrize(
    ("dim", "dtype"), [(64, jnp.float32), pytest.param(128, jnp.bfloat16, marks=pytest.mark.slow)]
)
def test_the_interpreted_tpu_kernels_equal_the_xla_path(dim: int, dtype: Any) -> None:
    tokens = 13 * TILE  # three blocks and a part
    inputs = operands(tokens, 4, 2, dim, dtype)
    ours, xla = with_gradients(attention("tpu")), with_gradients(attention("xla"))
    for fork_rate, padding in [(0, 0), (0.002, 300), (0.02, 0), (0.9, 5)]:
        subtree_end = random_forests(tokens, fork_rate, padding=padding)
        assert_close(ours(*inputs, subtree_end), xla(*inputs, subtree_end), TOLERANCE[dtype])


@pytest.mark.slow
def test_the_tpu_kernels_read_no_memory_that_they_have_not_written() -> None:
    from jax.experimental.pallas import tpu as pltpu

    from whiffletree.engine.kernels import attention_tpu

    def attend(q: Array, k: Array, v: Array, subtree_end: Array) -> Array:
        poisoned = pltpu.InterpretParams(uninitialized_memory="nan")
        blocks = attention_tpu.blocks_of(None, subtree_end[0])
        return attention_tpu.attend(poisoned, PLAIN, q[0], k[0], v[0], blocks)[0][None]

    inputs = *operands(9 * TILE, 2, 1, 64), random_forests(9 * TILE, 0.004, padding=20)
    got = jax.block_until_ready(with_gradients(attend)(*inputs))
    assert_close(got, with_gradients(dense)(*inputs), TOLERANCE[jnp.float32])


def test_the_tpu_kernels_list_only_live_pairs_and_within_scalar_memory() -> None:
    from whiffletree.engine.kernels import attention_tpu

    trunk_and_two_branches = jnp.repeat(
        jnp.array([3, 2, 3]) * attention_tpu.BLOCK, attention_tpu.BLOCK
    )
    blocks_of = functools.partial(attention_tpu.blocks_of, None)
    blocks = jax.jit(blocks_of)(trunk_and_two_branches)
    pairs = [divmod(pair, 2**16) for pair in blocks.by_query[: blocks.live_pairs].tolist()]
    assert pairs == [(0, 0), (1, 0), (1, 1), (2, 0), (2, 2)]
    for tokens in 2**16 + TILE, 2**18, 2**18 + TILE, 2**19:
        shapes = jax.eval_shape(blocks_of, jax.ShapeDtypeStruct((tokens,), jnp.int32))
        assert 4 * shapes.by_key.size < 0.51 * 2**20


@pytest.mark.parametrize(("dim", "sequence"), [(64, 1), (128, 2)])
def test_the_hopper_kernels_lower_for_cuda(dim: int, sequence: int) -> None:
    inputs = operands(4 * TILE, dim=dim, dtype=jnp.bfloat16, packs=2)
    run = with_gradients(attention("hopper", make_mesh((2, 1, 2), sequence=sequence)))
    traced = run.trace(*inputs, random_forests(4 * TILE, 0.01, packs=2))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3  # the output, dq, and dk with dv


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="interpret mode needs jax 0.12")
def test_the_interpreted_hopper_kernels_equal_the_xla_path() -> None:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # A trunk of 150 tokens forks into two branches; a second tree and padding follow.
    # Query tile 1 sees all of key tile 0. Tile 2 sees tiles 0 and 1 through a mask. Tile 3 skips
    # both, and sees some of tile 2.
    ends = np.repeat([340, 230, 340, 490], [150, 80, 110, 150])
    subtree_end = jnp.asarray(np.concatenate([ends, np.arange(491, 513)])[None], jnp.int32)
    inputs = *operands(4 * TILE, 2, 1, 64, jnp.bfloat16), subtree_end
    with plgpu.force_gpu_interpret_mode():
        got = jax.block_until_ready(with_gradients(attention("hopper"))(*inputs))
    assert_close(got, with_gradients(attention("xla"))(*inputs), TOLERANCE[jnp.bfloat16])


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="interpret mode needs jax 0.12")
def test_the_interpreted_hopper_kernels_take_wide_heads_and_every_option() -> None:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    # A chain to 400, and a branch from its token 99. Query tile 1 sees all of key tile 0, and
    # tile 2 sees it through the window. Tile 3 sees it only from the branch.
    subtree_end = jnp.asarray(np.repeat([512, 400, 512], [100, 300, 112])[None], jnp.int32)
    inputs = *operands(4 * TILE, 1, 1, 256, jnp.bfloat16), subtree_end
    scoring = Scoring(window=2 * TILE, scale=0.1, cap=3.0)
    with plgpu.force_gpu_interpret_mode():
        got = jax.block_until_ready(with_options("hopper", scoring)(*inputs))
    assert_close(got, with_options(None, scoring)(*inputs), TOLERANCE[jnp.bfloat16])


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "window"), [(64, 128), (128, 1000), (256, 512), (256, None)])
def test_the_hopper_kernels_take_every_option_on_a_gpu(dim: int, window: int | None) -> None:
    mesh, scoring = make_mesh(backend=None), Scoring(window, cap=5.0)
    if attention_path(mesh, dim, jnp.bfloat16) != "hopper":
        pytest.skip("needs a Hopper GPU")
    inputs = *operands(4096, 4, 2, dim, jnp.bfloat16), random_forests(4096, 0.001, padding=300)
    got, want = (with_options(path, scoring, mesh)(*inputs) for path in ("hopper", None))
    assert_close(got, want, 2 * TOLERANCE[jnp.bfloat16])


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(16, 8, 128), (9, 3, 64)])
def test_the_hopper_kernels_equal_the_xla_path_on_a_gpu(
    heads: int, kv_heads: int, dim: int
) -> None:
    mesh = make_mesh(backend=None)
    if attention_path(mesh, dim, jnp.bfloat16) != "hopper":
        pytest.skip("needs a Hopper GPU")
    inputs = operands(4096, heads, kv_heads, dim, jnp.bfloat16)
    hopper, xla = with_gradients(attention("hopper", mesh)), with_gradients(attention("xla", mesh))
    for fork_rate, padding in [(0, 0), (0.002, 300), (0.02, 0), (0.9, 5)]:
        subtree_end = random_forests(4096, fork_rate, padding=padding)
        # Both sides round to bf16.
        tolerance = 2 * TOLERANCE[jnp.bfloat16]
        assert_close(hopper(*inputs, subtree_end), xla(*inputs, subtree_end), tolerance)
