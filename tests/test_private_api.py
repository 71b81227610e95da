"""Each test fails when a library moves or changes the private name that `detalign.private_api` uses."""

import inspect

import pytest

from detalign import private_api
from tests.support.models import tiny_model


def test_weight_decay_leaves_out_biases_and_norms():
    model = tiny_model("qwen2")
    matrices = {name for name, weight in model.named_parameters() if weight.ndim == 2}
    assert private_api.decay_parameter_names(model) == matrices


def test_a_models_tensor_parallelism_can_be_hidden():
    model = tiny_model()
    model._tp_size = 2
    assert model.tp_size == 2
    private_api.hide_tensor_parallelism(model)
    assert model.tp_size is None


def test_a_missing_file_of_a_model_is_no_error(tmp_path):
    (tmp_path / "here.json").write_text("{}")
    assert private_api.file_if_any(str(tmp_path), "here.json", None) == str(tmp_path / "here.json")
    assert private_api.file_if_any(str(tmp_path), "absent.json", None) is None


def test_the_sequence_exchange_takes_its_arguments_in_the_order_that_we_give_them(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    pytest.importorskip("deepspeed")
    names = list(inspect.signature(private_api.sequence_all_to_all().__self__.forward).parameters)
    assert names[1:] == [
        *("group", "input", "scatter_idx", "gather_idx", "batch_dim_idx"),
        *("stream", "handle", "type", "is_fwd", "num_kv_heads"),
    ]


def test_deepspeed_neither_probes_nor_compiles_its_shared_memory_op(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    deepspeed = pytest.importorskip("deepspeed")
    monkeypatch.setattr(deepspeed.ops, "_probe_compatible_ops", pytest.fail)
    assert "__compatible_ops__" in inspect.getsource(deepspeed.comm.torch.build_shm_op)
    private_api.skip_deepspeed_op_probe()
    assert deepspeed.comm.torch.build_shm_op() is None
