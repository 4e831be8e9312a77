"""Faster versions of DistilBERT for SST-2, whose files lie in `sst2/`. It needs transformers."""

from transformers import AutoModelForSequenceClassification

from raynas import Latency, Search
from searchspaces import shrink
from trials import Subnet, texts

name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
model = AutoModelForSequenceClassification.from_pretrained(name, use_kernels=False)
data = texts("sst2/train.tsv", "sst2/dev.tsv", tokenizer=name)
space = shrink(model, data=data)

search = Search(
    space=space,
    trial=Subnet(data, weights=space.weights, race=True),
    costs={"latency_ms": Latency()},
    maximize="accuracy",
    minimize="latency_ms",
    samples=40,
)
