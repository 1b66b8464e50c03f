import os

from tidnorm.experiments.study.pool import Pool


def outcome(pool, function, *arguments):
    pool.submit("tag", function, *arguments)
    (found,) = pool.finished(60)
    return found


def test_a_worker_is_kept_until_it_fails_and_a_crash_costs_one_task():
    with Pool(1) as pool:
        first = outcome(pool, os.getpid).value
        assert outcome(pool, os.getpid).value == first
        assert "ValueError" in outcome(pool, int, "x").error
        assert outcome(pool, os.getpid).value != first
        assert outcome(pool, os.stat, "missing").error.startswith("[Errno 2]")
        assert "ended with code 3" in outcome(pool, os._exit, 3).error
        assert outcome(pool, abs, -2) == ("tag", 2, None)
