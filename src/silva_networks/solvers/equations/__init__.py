"""The Newton-type methods behind `solve_root`, `minimize` and `solve_qp`, on a matrix with a row a sample."""
