"""Search a narrow NAS-Bench-Macro on a tenth of Fashion-MNIST, then train six finalists on all."""

from torch.utils.data import Subset

from raynas import Search
from searchspaces import macro
from trials import Data, Train, fashion_mnist

data = fashion_mnist()
tenth = Data(Subset(data.train, range(0, len(data.train), 10)), data.valid)

search = Search(
    space=macro(width=8),
    trial=Train(tenth, epochs=2, warmup=0.2),
    maximize="accuracy",
    minimize="macs",
    at_most={"params": 150_000},
    samples=40,
    finish=Train(data, epochs=6, warmup=0.2, label_smoothing=0.1),
    finalists=6,
    require={"test_accuracy": 0.91},
)
