import pytest
import ray

from raynas.executors.ray.session import private_ray


@pytest.fixture(scope="module")
def shared_ray():
    with private_ray(num_cpus=2, num_gpus=1):  # Ray takes our word for the GPU.
        yield
        assert ray.is_initialized()
