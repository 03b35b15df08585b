"""check-config recognizes every key that the installed DeepSpeed reads."""

import inspect
import json

import pytest
from test_configs import run_check_config

pytest.importorskip("deepspeed")

from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.runtime import config as deepspeed_config
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config_utils import DeepSpeedConfigModel
from deepspeed.runtime.zero import offload_config
from torch.optim import Adam

# A value for each key that makes DeepSpeed compute something that chunktide does not.
RESULT_CHANGING_VALUES = {
    "bf16.bf16_master_weights_and_grads": True,
    "bf16.bf16_optimizer_states": True,
    "data_efficiency.enabled": True,
    "data_types.buffer_dtype": "bf16",
    "data_types.keep_in_fp32_modules": ["wo"],
    "data_types.param_dtype": "bf16",
    "deterministic_mode": True,
    "expert_parallel.enabled": True,
    "fp16.fp16_master_weights_and_grads": True,
    "gradient_allreduce_op": "sum",
    "hifloat8.enabled": True,
    "hybrid_engine.enabled": True,
    "managed_gradient_accumulation": False,
    "optimizer.params.amsgrad": True,
    "optimizer.params.eps_inside_sqrt": True,
    "optimizer.params.maximize": True,
    "pipeline.stages": 2,
    "quantization.subchannel.enabled": True,
    "sequence_parallel_size": 2,
    "tensor_parallel.autotp_size": 2,
    "torch_autocast.enabled": True,
    "weight_quantization.quantized_initialization.num_bits": 4,
    "zero_optimization.zenflow": {},
    "zero_optimization.zero_quantized_gradients": True,
    "zero_optimization.zero_quantized_nontrainable_weights": True,
    "zero_optimization.zero_quantized_weights": True,
}


class RecordingDict(dict):
    """Adds the dotted name of each key that is looked up to `names`."""

    def __init__(self, values, names, prefix=""):
        super().__init__(values)
        self.names, self.prefix = names, prefix

    def __contains__(self, key):
        self.names.add(self.prefix + key)
        return super().__contains__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default

    def keys(self):
        return self


def list_model_keys(prefix, model):
    return {
        f"{prefix}.{key}"
        for name, field in model.model_fields.items()
        for key in (name, field.alias or name)
    }


def list_parameter_keys(prefix, function):
    names = list(inspect.signature(function).parameters)[1:]
    return {f"{prefix}.params.{name}" for name in names}


def list_deepspeed_keys():
    keys = set()
    sections = ("activation_checkpointing", "data_types", "flops_profiler", "torch_autocast")
    values = {name: RecordingDict({}, keys, f"{name}.") for name in sections}
    config = deepspeed_config.DeepSpeedConfig(
        RecordingDict({"train_batch_size": 1, **values}, keys)
    )
    models = {
        "bf16": config.bfloat16_config,
        "bfloat16": config.bfloat16_config,
        "comms_logger": CommsLoggerConfig(),
        "compile": config.compile_config,
        "fp16": config.float16_config,
        "hybrid_engine": config.hybrid_engine,
        "quantization": config.quantization_config,
        "tensor_parallel": config.tensor_parallel_config,
        "timers.throughput": config.timers_config,
        "zero_optimization": config.zero_config,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig(),
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig(),
    }
    # A config class that a later DeepSpeed adds must be listed here.
    used_models = {type(value) for value in vars(config).values()} - {type(config.monitor_config)}
    assert {model for model in used_models if issubclass(model, DeepSpeedConfigModel)} <= {
        type(model) for model in models.values()
    }
    models |= {name: model for name, model in config.monitor_config if name != "enabled"}
    for prefix, model in models.items():
        keys |= list_model_keys(prefix, type(model))
    return keys


def get_key_statuses(values, tmp_path):
    """`values` may use dotted keys, which chunktide treats as nested keys."""
    (tmp_path / "config.json").write_text(json.dumps(values))
    return json.loads(run_check_config(tmp_path / "config.json", "--json").stdout)["keys"]


def list_unknown_keys(keys, values, tmp_path):
    key_statuses = get_key_statuses(dict.fromkeys(keys) | values, tmp_path)
    return [key for key in keys if key_statuses[key] == "unknown"]


def test_no_key_of_deepspeed_config_classes_is_unknown(tmp_path):
    keys = list_deepspeed_keys()
    assert {"dataloader_drop_last", "data_types.param_dtype", "fp16.hysteresis"} <= keys
    for optimizer in (FusedAdam, DeepSpeedCPUAdam, FusedLamb, Adam):
        keys |= list_parameter_keys("optimizer", optimizer)
    assert list_unknown_keys(keys, {"optimizer.type": "Lamb"}, tmp_path) == []


@pytest.mark.parametrize("name", lr_schedules.VALID_LR_SCHEDULES)
def test_no_scheduler_parameter_is_unknown(name, tmp_path):
    keys = list_parameter_keys("scheduler", getattr(lr_schedules, name))
    assert list_unknown_keys(keys, {"scheduler.type": name}, tmp_path) == []


def test_unsupported_keys_that_change_results_are_rejected(tmp_path):
    key_statuses = get_key_statuses(RESULT_CHANGING_VALUES, tmp_path)
    assert key_statuses == dict.fromkeys(RESULT_CHANGING_VALUES, "refused")
