"""An interrupted fit resumes from its last iterate, and only for the same problem."""

from contextlib import contextmanager

import pytest
from pooled_models import make_pooled_and_merged_problems
from saved_fits import FIT_FACTORIES, make_continuous_model
from small_models import assert_allclose, assert_input_error

import fastirl
from fastirl.api import fitting


@pytest.fixture
def interruptible_fit(monkeypatch):
    """A function that returns (fit, iteration count), or is interrupted at the given iteration."""

    def run_fit(interrupt_iteration, *problem, **options):
        iterations = []

        def record_iteration():
            iterations.append(None)
            if len(iterations) == interrupt_iteration:
                raise KeyboardInterrupt

        monkeypatch.setattr(
            fitting, "track_progress", contextmanager(lambda *_: (yield record_iteration))
        )
        return fastirl.fit(*problem, **options), len(iterations)

    return run_fit


def make_continuous_problem():
    return make_continuous_model(), FIT_FACTORIES["continuous"]().demonstrations


@pytest.mark.parametrize(
    ("make_problem", "options"),
    [
        (lambda: make_pooled_and_merged_problems()[0], {}),
        (lambda: make_pooled_and_merged_problems(collinear=True)[1], {"method": "minmax"}),
        (lambda: make_pooled_and_merged_problems(discount=0.9)[1], {"radius": 0.5}),
        (make_continuous_problem, {}),
    ],
)
def test_fit_resumes_from_checkpoint(make_problem, options, interruptible_fit, tmp_path):
    problem, path = make_problem(), tmp_path / "fit.json"
    expected, iteration_count = interruptible_fit(None, *problem, **options)
    with pytest.raises(KeyboardInterrupt):
        interruptible_fit(iteration_count, *problem, checkpoint=path, **options)
    resumed, remaining_count = interruptible_fit(None, *problem, checkpoint=path, **options)
    assert remaining_count < iteration_count and len(resumed.estimate.optimum.objective_values) <= 2
    assert resumed.status == expected.status
    assert_allclose(resumed.theta, expected.theta, 1e-7)
    assert_allclose(resumed.uncertainty.covariance, expected.uncertainty.covariance, 1e-7)
    assert list(tmp_path.iterdir()) == [path]


def test_checkpoint_of_another_problem_is_rejected_and_preserved(tmp_path):
    (model, data), path = make_pooled_and_merged_problems()[1], tmp_path / "fit.json"
    fastirl.fit(model, data, checkpoint=path)
    original_content, weights = path.read_bytes(), data.weights.copy()
    weights[0] += 1
    with assert_input_error("another problem", "its loss was"):
        fastirl.fit(model, data.with_weights(weights), checkpoint=path)
    with assert_input_error("another problem", "method 'mle'"):
        fastirl.fit(model, data, method="minmax", checkpoint=path)
    with assert_input_error("another problem", "discount"):
        fastirl.fit(model.with_discount(0.5), data, checkpoint=path)
    assert path.read_bytes() == original_content


@pytest.mark.parametrize(
    "content", [b"episode,step\n", b"", b"[1]", b'{"theta": 1}', b"\xff\xfe\0"]
)
def test_non_checkpoint_file_is_not_overwritten(content, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    with assert_input_error("not a checkpoint"):
        fastirl.fit(*make_pooled_and_merged_problems()[1], checkpoint=path)
    assert path.read_bytes() == content


def test_checkpoint_in_missing_directory_is_rejected(tmp_path):
    with assert_input_error("no directory"):
        fastirl.fit(
            *make_pooled_and_merged_problems()[1], checkpoint=tmp_path / "absent" / "fit.json"
        )
