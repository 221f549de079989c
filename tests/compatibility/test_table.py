"""The manual's table is what the checks find. `make slow` runs the cells that compile or export."""

import pytest
from compatibility.features import FAMILIES, FEATURES, SLOW, outcome
from compatibility.table import label, published

QUICK = [(family, feature) for family in FAMILIES for feature in FEATURES if feature not in SLOW]
IN_CI = [
    pytest.param(family, feature, marks=pytest.mark.slow)
    for family in FAMILIES
    for feature in SLOW
    if (family, feature) != ("DEQLayer", "compile") and published()[label(family)][feature] != "–"
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("family", "feature"), [*QUICK, ("DEQLayer", "compile"), *IN_CI])
def test_the_table_is_true(family, feature):
    assert outcome(family, feature) == published()[label(family)][feature]
