import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from replay_trainer.methods.gem.method import project


def reference(gradient, memories):
    """The problem as the paper states it, in the weights' own space."""
    units = memories / np.maximum(np.linalg.norm(memories, axis=1, keepdims=True), 1e-30)
    constraint = {"type": "ineq", "fun": lambda x: units @ x, "jac": lambda x: units}

    def distance(x):
        return ((x - gradient) ** 2).sum() / 2

    def jacobian(x):
        return x - gradient

    return minimize(distance, 0 * gradient, jac=jacobian, constraints=constraint, method="SLSQP", tol=1e-14).x


def projected(gradient, memories):
    pieces = list(torch.tensor(gradient).tensor_split([3]))
    moved = project(pieces, torch.tensor(memories).tensor_split([3], 1))
    return torch.cat(pieces).numpy(), moved


@given(st.integers(1, 9), st.integers(0, 10_000), st.sampled_from(["plain", "parallel", "zero"]))
def test_gem_satisfies_every_constraint_and_matches_a_reference_solver(count, seed, kind):
    rng = np.random.default_rng(seed)
    gradient = rng.normal(size=7)
    memories = rng.normal(size=(count, 7)) * 10 ** rng.uniform(-4, 4, (count, 1))
    memories[-1] = {"plain": memories[-1], "parallel": 2 * memories[0], "zero": 0}[kind]
    result, moved = projected(gradient, memories)
    assert (memories @ result >= -1e-8 * np.linalg.norm(memories, axis=1)).all()
    assert result == pytest.approx(reference(gradient, memories), abs=1e-5)
    assert moved == (memories @ gradient < 0).any()
    assert moved or (result == gradient).all()


def test_one_constraint_is_a_gems_formula():
    gradient = np.array([1.0, -2, 0, 4])
    memory = np.array([0.0, 3, 1, -1])
    expected = gradient - gradient @ memory / (memory @ memory) * memory
    assert projected(gradient, memory[None])[0] == pytest.approx(expected)


def test_an_overflow_in_the_memory_spoils_the_step_so_that_it_is_skipped():
    assert np.isnan(projected(np.ones(4), np.array([[np.inf, 0, 0, 0]]))[0]).all()
