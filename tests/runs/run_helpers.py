import tiny


def names(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_run(one, other):
    assert tiny.distance(one.weights, other.weights) == 0
    for name in ("step", "loss", "eval_loss", "learning_rate", "num_tokens"):
        assert one.series(name) == other.series(name)
