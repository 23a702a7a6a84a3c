import multiprocessing

import pytest
import torch


def pytest_configure():
    # The fork server imports torch once, for all the worker processes of the tests.
    multiprocessing.set_start_method("forkserver", force=True)
    multiprocessing.set_forkserver_preload(["torchrl_ec", "torchrl.collectors", "torch._dynamo"])


@pytest.fixture(autouse=True)
def configure_torch():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    if item.get_closest_marker("ray"):
        pytest.importorskip("ray")
