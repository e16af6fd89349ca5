import pytest


@pytest.fixture(params=["thread", "process"])
def workers(request):
    return {"num_workers": 2, "worker_type": request.param}
