import threading

import pytest

from sb3_recurrent.kernels import threads
from sb3_recurrent.kernels.threads import run_side_by_side


@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.parametrize("n_jobs", [1, 2, 3])
def test_each_job_runs_once_and_results_keep_their_order(n_threads, n_jobs, set_threads):
    set_threads(n_threads)
    ran = []
    assert run_side_by_side([lambda job=job: ran.append(job) or job for job in range(n_jobs)]) == list(range(n_jobs))
    assert sorted(ran) == list(range(n_jobs))


@pytest.mark.skipif(not threads._team.usable, reason="torch has no GNU-compatible OpenMP")
@pytest.mark.parametrize("n_threads", [1, 2])
def test_jobs_use_as_many_threads_as_torch_may(n_threads, set_threads):
    set_threads(n_threads)
    assert len(set(run_side_by_side([threading.get_ident] * 2))) == n_threads


def test_an_error_on_another_thread_reaches_the_caller(set_threads):
    set_threads(2)
    with pytest.raises(ZeroDivisionError):
        run_side_by_side([lambda: 1, lambda: 1 / 0])
