"""An architecture and its learning rate together. ASHA stops most trainings after a few epochs."""

from digits import convnet
from ray import tune

from raynas import ASHA, Search
from trials import Train, digits

search = Search(
    space=convnet() | {"lr": tune.loguniform(1e-3, 1)},
    trial=Train(digits(), epochs=27),
    scheduler=ASHA(steps=27, grace=3),
    maximize="accuracy",
    minimize="macs",
    samples=60,
)
