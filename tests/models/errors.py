def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
