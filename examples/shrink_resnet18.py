"""Faster versions of a pretrained ResNet-18 for the class folders in `images/`. It needs timm."""

import timm

from raynas import Latency, Search
from searchspaces import shrink
from trials import Subnet, Supernet, Train, image_folder

data = image_folder("images", size=32, crop=2)
space = shrink(timm.create_model("resnet18.a1_in1k", pretrained=True), shape=data.shape)
weights = Supernet(epochs=4, start=space.weights, lr=3e-3)

search = Search(
    space=space,
    trial=Subnet(data, weights=weights, calibrate=500, cache_bytes=2e8),
    costs={"latency_ms": Latency()},
    maximize="accuracy",
    minimize="latency_ms",
    samples=80,
    finish=Train(data, epochs=6, inherit=True, optimizer="adamw", lr=3e-3, warmup=0.2),
    finalists=4,
)
