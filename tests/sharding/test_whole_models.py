"""`td.jit(shard=True)` on whole models: on eight devices, in two processes, and for absent devices."""

import os
import socket

import jax
import jax.numpy as jnp
import maxtext
import numpy as np
import pytest
import sharded_models
from helpers import assert_same, in_processes, join_on_loopback, normal

import tracedispatch as td
from tracedispatch.sharding import gpus

NEEDS = dict.fromkeys(["llama", "bert", "vit", "resnet"], "transformers.modeling_flax_utils")
NEEDS |= {"from_torch": "torch", "scanned": "jax", "experts": "jax"}


def compare_with_shardings_by_hand(name, batch):
    jax.config.update("jax_num_cpu_devices", 8)
    case = getattr(sharded_models, name)(batch)
    found, step = sharded_models.measured(case)
    # All weights as one vector, since the gradient of a key's bias is rounding error alone.
    joined = lambda results: [
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(each)]) for each in results
    ]
    assert_same(joined(step(*case.args)), joined(jax.jit(case.step)(*case.args)), 1e-4)
    assert found["as written"][0] <= 0.16
    assert found["chosen"][1] <= 1.1 * sharded_models.least_sent_by_hand(found)


@pytest.mark.sweep
@pytest.mark.parametrize("batch", [64, 1])
@pytest.mark.parametrize("name", NEEDS)
def test_it_shares_the_work_and_sends_no_more_than_shardings_by_hand(name, batch):
    pytest.importorskip(NEEDS[name])
    in_processes(compare_with_shardings_by_hand, [(name, batch)], PYTHONPATH=os.environ.get("PYTHONPATH", ""))


def descend(weights, x):
    loss, gradients = jax.value_and_grad(lambda w: ((jnp.tanh(x @ w[0]) @ w[1] - x) ** 2).mean())(weights)
    return jax.tree.map(lambda w, g: w - g, weights, gradients), loss


def train_as_one_of_two(port, index):
    join_on_loopback(port, index)
    for rows, limit in ((2048, None), (2048, "1MiB"), (1, None)):
        random = np.random.default_rng(0)
        draw = lambda *shape: random.standard_normal(shape, np.float32) / 8  # noqa: B023
        weights = expected = [draw(64, 256), draw(256, 64)]
        x, read = draw(rows, 64), set()
        step = td.jit(descend, shard=True, memory_limit=limit)
        to = step.shardings_for(weights, jax.ShapeDtypeStruct(x.shape, x.dtype))[1]
        own = jax.make_array_from_callback(x.shape, to, lambda at: read.update(range(rows)[at[0]]) or x[at])  # noqa: B023
        assert len(read) == max(rows // 2, 1)
        for _ in range(3):
            (weights, loss), (expected, wanted) = step(weights, own), descend(expected, x)
            assert float(loss) == pytest.approx(float(wanted), rel=1e-5)
        for got, whole in zip(weights, expected):
            assert got.sharding.num_devices == 4
            for shard in got.addressable_shards:
                assert_same(shard.data, whole[shard.index], 1e-5)
    jax.distributed.shutdown()


@pytest.mark.outside
def test_two_processes_reach_one_choice_and_feed_their_own_rows():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    in_processes(train_as_one_of_two, [(port, 0), (port, 1)], PYTHONHASHSEED="random")


def test_orbax_loads_a_model_already_split(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    weights, x, step = [normal(64, 1024), normal(1024, 64)], normal(1, 64), td.jit(descend, shard=True)
    shapes = jax.eval_shape(lambda: weights)
    shardings = step.shardings_for(shapes, x)[0]
    with checkpoint.StandardCheckpointer() as files:
        files.save(tmp_path / "weights", weights)
        files.wait_until_finished()
        loaded = files.restore(
            tmp_path / "weights", [x.update(sharding=to) for x, to in zip(shapes, shardings)]
        )
    assert [each.addressable_shards[0].data.shape for each in loaded] == [(64, 256), (256, 64)]
    with jax.transfer_guard_device_to_device("disallow"):
        got = step(loaded, np.asarray(x))
    assert_same(got, descend(weights, x), 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("run", [*maxtext.RUNS, maxtext.UNSEEN], ids=lambda run: f"{run.slice}-{run.name}")
def test_maxtexts_runs_without_their_annotations(run):
    chosen = maxtext.estimated(run, sharded=False)
    assert chosen.fits and chosen.expected_seconds <= 1.05 * maxtext.estimated(run).expected_seconds


LLAMA_8B = maxtext.Run("H100-8", "8B", 4096, 32, 14336, 32, 1, "full", 1, 0, length=4096, key_heads=8)


@pytest.mark.outside
@pytest.mark.skipif(not gpus.has_cuda_plugin(), reason="needs JAX's CUDA plugin: run `make test-cuda`")
def test_an_8b_llama_fits_8_h100s_by_xlas_gpu_compiler(monkeypatch):
    monkeypatch.setattr(maxtext, "VOCABULARY", 128_256)
    build = lambda mesh, batch: maxtext.training(mesh, batch, LLAMA_8B, sharded=False)
    found = td.estimate(build, "H100-8", batch=8, search=False)["H100-8"]
    assert found.fits and found.method == "GPU compiler"
    assert found.peak_bytes > 12 * 8e9 / 8  # an eighth of the weights and their two moments
