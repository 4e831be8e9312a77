from raynas import NSGA2, Search
from searchspaces import macro
from trials import Subnet, Supernet, Train, digits

data = digits()
search = Search(
    space=macro(width=1).only(layer6=["skip"], layer7=["skip"]),
    trial=Subnet(data, weights=Supernet(epochs=12), calibrate=200, race=True),
    strategy=NSGA2(4),
    maximize="accuracy",
    minimize="macs",
    costs={"skips": lambda config: list(config.values()).count("skip")},
    samples=8,
    finish=Train(data, epochs=2, inherit=True, lr=0.02),
    finalists=2,
)
