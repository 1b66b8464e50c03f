"""Entries of results.json with chosen scores, for the reports to be tested on."""


def made_up_run(norm, score, seed=0, **changes):
    tid = None if norm == "ln" or score is None else 0.1
    return {
        "norm": norm,
        "placement": "post",
        "seed": seed,
        "status": "diverged" if score is None else "done",
        "metric": "F1",
        "split": "test",
        "score": score,
        "valid_score": score,
        "baseline": 10.0,
        "score_batch_stats": tid and score,
        "mean_tid": tid,
        "var_tid": tid,
        "gap": tid,
        "layers": {name: {"mean_tid": tid, "var_tid": tid} for name in "ab"} if tid else {},
        "frozen_at": None,
        "curves": {
            "step": [5, 10],
            "train_loss": [2.0, 1.0],
            "valid_loss": [None, 1.5],
            "mean_tid": [tid, tid],
        },
        "samples": [],
        "steps": 1000,
        "seconds": 1.0,
        "settings": {"norm": norm},
    } | changes


def made_up_runs(norm, scores, **changes):
    return [made_up_run(norm, score, seed, **changes) for seed, score in enumerate(scores)]


def made_up_results(runs, **data):
    sizes = {"train": 800, "valid": 100, "test": 100}
    described = {"name": "toy", "task": "tag", "sizes": sizes, "notes": []}
    return {"version": 1, "complete": True, "data": described | data, "runs": runs}
