"""How a solution is differentiated: implicitly, approximately, or through reversible steps."""
