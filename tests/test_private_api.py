"""A torch that lacks a private API gives one warning and the same results, more slowly."""

import ast
import importlib
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from helpers import create_agent, create_cue_task, create_quick_settings
from torch import nn
from torch.utils import _python_dispatch

import everlearn as el
from everlearn.backend import devices, private_api
from everlearn.backend.capture import GraphRunner
from everlearn.backend.optimizers import create_optimizer

CPU = torch.device("cpu")
# Private attributes of torch's objects, as opposed to those of its modules.
PRIVATE_ATTRIBUTE_SUFFIXES = ("_hooks", "_schema", "_op", "_version", "_base", "_cdata")


@contextmanager
def patch_torch(owner, name, replacement=None):
    """Probe again with `owner.name` replaced, or deleted if `replacement` is None."""
    try:
        with pytest.MonkeyPatch.context() as patch:
            apply = patch.setitem if owner is os.environ else patch.setattr
            apply(owner, name, replacement) if replacement else patch.delattr(owner, name)
            importlib.reload(private_api)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                yield caught
    finally:
        importlib.reload(private_api)


def learn_action_values():
    agent = create_agent()
    settings = create_quick_settings(target_update="average", optimizer="rmsprop")
    agent.learn(create_cue_task(), 200, settings)
    policy = agent.policy("cue")
    assert [policy([1.0, 0]), policy([0.0, 1])] == [0, 1]
    return [*policy.values([1.0, 0]), *policy.values([0.0, 1])]


@pytest.fixture(scope="module")
def expected_values():
    return learn_action_values()


def do_nothing(*arguments, **keywords):
    pass


def test_the_installed_torch_has_every_api():
    features = [x for x in vars(private_api).values() if isinstance(x, private_api._Feature)]
    if not torch.cuda.is_available():
        features.remove(private_api._cuda_graphs)
    assert len(features) >= 4
    assert all(feature.is_available for feature in features)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "feature"),
    [
        (torch, "_fused_adam_", None, "fused Adam"),
        (torch, "_fused_adam_", do_nothing, "fused Adam"),
        (torch, "_foreach_add_", None, "foreach"),
        (torch, "_foreach_lerp_", do_nothing, "foreach"),
        (_python_dispatch, "TorchDispatchMode", None, "graph capture"),
        (torch._C, "TensorBase", None, "graph capture"),
        (torch.ops.aten.mul.Tensor, "_schema", None, "graph capture"),
        (nn.Module, "register_forward_hook", lambda *_: torch.no_grad(), "graph capture"),
    ],
)
@pytest.mark.sampled(stride=10)
def test_a_missing_or_broken_api_warns_once_and_learns_the_same_values(
    owner, name, replacement, feature, expected_values
):
    with patch_torch(owner, name, replacement) as caught:
        assert learn_action_values() == pytest.approx(expected_values, abs=1e-3)
        assert GraphRunner(CPU, enabled=True).enabled == (feature != "graph capture")
    assert [feature in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("name", ["adam", "amsgrad", "rmsprop"])
def test_the_public_operators_take_the_same_steps_as_the_fused_kernel(name):
    def minimize():
        weights, optimizer = nn.Parameter(torch.linspace(-1, 2, 5)), create_optimizer(name, 0.05)
        for step in range(30):  # Decaying gradients distinguish AMSGrad from Adam.
            optimizer.minimize_loss(0.5**step * weights.square().sum(), [weights])
        return weights

    expected = minimize()
    with patch_torch(os.environ, "EVERLEARN_EAGER", "1"):
        torch.testing.assert_close(minimize(), expected)


def test_the_environment_variable_selects_every_fallback_without_a_warning(
    expected_values, monkeypatch
):
    with patch_torch(os.environ, "EVERLEARN_EAGER", "1") as caught, monkeypatch.context() as patch:
        for name in ("_fused_adam_", "_foreach_add_", "_foreach_lerp_"):
            patch.delattr(torch, name)
        assert learn_action_values() == pytest.approx(expected_values, abs=1e-3)
        assert not GraphRunner(CPU, enabled=True).enabled
    assert not caught


def test_float32_is_chosen_without_bfloat16_detection():
    settings = type("Settings", (), {"precision": "auto"})
    with patch_torch(torch.cpu, "_is_avx512_bf16_supported", lambda: True):
        assert devices.choose_precision(settings, CPU, 10**9) == "bfloat16"
    with patch_torch(torch.cpu, "_is_avx512_bf16_supported") as caught:
        assert devices.choose_precision(settings, CPU, 10**9) == "float32"
    assert len(caught) == 1


def test_only_cuda_graphs_need_the_cublas_api(monkeypatch):
    cuda, name = torch.device("cuda"), "_cuda_clearCublasWorkspaces"
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, name, do_nothing, raising=False)
        importlib.reload(private_api)
        assert GraphRunner(cuda, enabled=True).enabled
        with patch_torch(torch._C, name) as caught:
            assert GraphRunner(CPU, enabled=True).enabled
            assert not caught
            assert not GraphRunner(cuda, enabled=True).enabled
            assert len(caught) == 1
    importlib.reload(private_api)


@pytest.mark.slow
def test_everlearn_imports_and_learns_without_the_apis():
    script = """
import torch, torch.utils._python_dispatch as dispatch
del torch._fused_adam_, torch._foreach_add_, torch._foreach_lerp_, dispatch.TorchDispatchMode
del torch.cpu._is_avx512_bf16_supported
from helpers import create_cue_task, create_trained_agent
policy = create_trained_agent(create_cue_task(), 200).policy("cue")
print(policy([1.0, 0]), policy([0.0, 1]))
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.stdout == "0 1\n", result.stderr
    assert result.stderr.count("everlearn cannot use") == 3


def find_private_torch_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    torch_names, dotted_names = {"torch"}, []
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (prefix + alias.name).split(".")[0] == "torch":
                    torch_names.add(alias.asname or alias.name)
                    dotted_names.append(prefix + alias.name)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            name = ast.unparse(node)
            if name.split(".")[0] in torch_names and "(" not in name:
                dotted_names.append(name)
            elif node.attr.endswith(PRIVATE_ATTRIBUTE_SUFFIXES) and not name.startswith("self."):
                dotted_names.append(node.attr)
    return {
        part
        for name in dotted_names
        for part in name.split(".")
        if part.startswith("_") and not part.endswith("__")
    }


def test_no_other_module_uses_a_private_torch_name():
    names_by_file = {
        path.name: names
        for path in Path(el.__file__).parent.rglob("*.py")
        if (names := find_private_torch_names(path.read_text(encoding="utf-8")))
    }
    assert names_by_file.pop("private_api.py") >= {"_C", "_ops", "_schema", "_backward_hooks"}
    assert names_by_file == {}
