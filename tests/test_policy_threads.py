"""Policies that are called from several threads."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import create_cue_task, create_trained_agent
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import everlearn as el

TIMEOUT = 60


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)
    sys.setswitchinterval(interval)


@pytest.mark.sampled(stride=2)
@pytest.mark.usefixtures("frequent_thread_switches")
@pytest.mark.parametrize("policy_count", [1, 8])
def test_policies_without_memory_are_thread_safe(policy_count):
    agent = create_trained_agent(create_cue_task(), 160)
    observations = np.random.default_rng(0).random((400, 2), np.float32)

    def call_policy(policy, observation):
        return policy(observation), policy.values(observation).tolist()

    reference = agent.policy("cue")
    expected = [call_policy(reference, observation) for observation in observations]
    policies = [agent.policy("cue") for _ in range(policy_count)] * (400 // policy_count)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call_policy, policies, observations)) == expected
    with ThreadPoolExecutor(1) as pool:  # A new thread starts from the process-wide count.
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    assert not is_in_torch_dispatch_mode()


def test_a_policy_with_memory_refuses_overlapping_calls_and_keeps_its_state():
    agent = create_trained_agent(create_cue_task(memory="reservoir"), 24)
    policy, reference = agent.policy("cue"), agent.policy("cue")
    has_started, may_finish = threading.Event(), threading.Event()

    class BlockingObservation:
        def __array__(self, dtype=None, copy=None):
            has_started.set()
            may_finish.wait(TIMEOUT)
            return np.float32([1, 0])

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(policy, BlockingObservation())
        try:
            assert has_started.wait(TIMEOUT)
            for call in (lambda: policy([0, 1]), lambda: policy.values([0, 1]), policy.reset):
                with pytest.raises(el.UsageError, match="Give each thread its own"):
                    call()
        finally:
            may_finish.set()
    assert future.result() == reference([1, 0])
    assert policy.values([0, 1]).tolist() == reference.values([0, 1]).tolist()


@pytest.mark.parametrize("memory", ["none", "reservoir"])
def test_a_used_policy_can_be_pickled_and_copied(memory):
    policy = create_trained_agent(create_cue_task(memory=memory), 24).policy("cue")
    for _ in range(3):
        policy([1, 0])
    for duplicate in (pickle.loads(pickle.dumps(policy)), copy.deepcopy(policy)):
        assert duplicate.values([0, 1]).tolist() == policy.values([0, 1]).tolist()
