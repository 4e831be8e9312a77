from pathlib import Path

from ray import tune

from raynas import Random, Search
from trials import Lookup

search = Search(
    space={"depth": tune.choice([1, 2, 3]), "act": tune.choice(["relu", "gelu"])},
    trial=Lookup(Path(__file__).parent / "table.csv", costs="params"),
    strategy=Random(),
    maximize="accuracy",
    minimize="params",
    samples=6,
)
