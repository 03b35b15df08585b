#include <array>

#include "config/sections.h"

namespace chunktide {
namespace {

// Hints are listed individually, so that a misspelled key is reported as unknown.
constexpr std::array kZeroHints = {"allgather_bucket_size",
                                   "allgather_partitions",
                                   "compute_grad_norm",
                                   "contiguous_gradients",
                                   "cpu_offload_params",
                                   "cpu_offload_use_pin_memory",
                                   "elastic_checkpoint",
                                   "enable_sanity_checks",
                                   "ignore_unused_parameters",
                                   "leaf_module",
                                   "legacy_stage1",
                                   "load_from_fp32_weights",
                                   "log_trace_cache_warnings",
                                   "memory_efficient_linear",
                                   "mics_hierarchical_params_gather",
                                   "mics_shard_size",
                                   "overlap_comm",
                                   "override_module_apply",
                                   "parameter_alignment",
                                   "pipeline_loading_checkpoint",
                                   "reduce_bucket_size",
                                   "reduce_scatter",
                                   "reflow",
                                   "retain_gpu_grad_partition_until_step",
                                   "round_robin_gradients",
                                   "save_muon_momentum_buffer_in_memory",
                                   "stage3_gather_fp16_weights_on_model_save",
                                   "sub_group_size",
                                   "use_multi_rank_bucket_allreduce",
                                   "zero_hpz_partition_size"};
// DeepSpeed accepts these with and without the prefix "stage3_".
constexpr std::array kStage3Hints = {"allgather_sequential",
                                     "gather_16bit_weights_on_model_save",
                                     "max_live_parameters",
                                     "max_reuse_distance",
                                     "model_persistence_threshold",
                                     "module_granularity_threshold",
                                     "param_persistence_threshold",
                                     "prefetch_bucket_size",
                                     "use_all_reduce_for_fetch_params"};
constexpr std::array kOffloadHints = {
    "buffer_count", "buffer_size",   "cpuadam_cores_perc", "fast_init", "max_in_cpu",   "nvme_path",
    "pin_memory",   "pipeline_read", "pipeline_write",     "ratio",     "super_offload"};
constexpr std::array kOtherHints = {"activation_checkpointing.contiguous_memory_optimization",
                                    "activation_checkpointing.number_checkpoints",
                                    "activation_checkpointing.partition_activations",
                                    "activation_checkpointing.synchronize_checkpoint_boundary",
                                    "aio",
                                    "allgather_size",
                                    "autotuning",
                                    "checkpoint",
                                    "optimizer.params.comm_backend_name",
                                    "optimizer.params.cuda_aware",
                                    "compile",
                                    "data_parallel_size",
                                    "datastates_ckpt",
                                    "disable_allgather",
                                    "disable_python_gc",
                                    "gradient_predivide_factor",
                                    "graph_harvesting",
                                    "log_level",
                                    "nebula",
                                    "optimizer.legacy_fusion",
                                    "optimizer.params.capturable",
                                    "optimizer.params.fused",
                                    "optimizer.params.foreach",
                                    "optimizer.params.fp32_optimizer_states",
                                    "optimizer.params.set_grad_none",
                                    "prescale_gradients",
                                    "seq_parallel_communication_data_type",
                                    "sparse_gradients",
                                    "timers",
                                    "use_data_before_expert_parallelism",
                                    "vocabulary_size",
                                    "zero_allow_untested_optimizer",
                                    "zero_force_ds_cpu_optimizer"};
constexpr std::array kBf16Hints = {"check_grad_overflow", "check_overflow",
                                   "immediate_grad_update"};
// bf16 has no loss scale, but files often copy the fp16 block's keys.
constexpr std::array kIgnoredBf16Keys = {
    "auto_cast",  "consecutive_hysteresis", "hysteresis",    "initial_scale_power",
    "loss_scale", "loss_scale_window",      "min_loss_scale"};

// These keys only enable logging, so ignoring them cannot change the result.
constexpr std::array kUnsupportedReports = {"comet", "csv_monitor", "dump_state",
                                            "memory_breakdown", "wandb"};

// Each key, and the feature that it enables.
constexpr std::array kUnsupportedKeys = std::to_array<std::pair<const char*, const char*>>({
    {"bf16.bf16_master_weights_and_grads", "16-bit master weights"},
    {"bf16.bf16_optimizer_states", "16-bit moments"},
    {"bfloat16.bf16_master_weights_and_grads", "16-bit master weights"},
    {"bfloat16.bf16_optimizer_states", "16-bit moments"},
    {"compression_training", "compression"},
    {"curriculum_learning", "curriculum learning"},
    {"data_efficiency", "data sampling and routing"},
    {"data_types.buffer_dtype", "casting buffers"},
    {"data_types.keep_in_fp32_modules", "fp32 modules in a 16-bit model"},
    {"deterministic_mode", "this flag; call torch.use_deterministic_algorithms instead"},
    {"eigenvalue", "quantization"},
    {"elasticity", "elastic batch sizes"},
    {"expert_parallel", "expert parallelism"},
    {"fp16.fp16_master_weights_and_grads", "16-bit master weights"},
    {"hifloat8", "quantization"},
    {"hybrid_engine", "the hybrid inference engine"},
    {"low_precision", "quantization"},
    {"optimizer.params.amsgrad", "AMSGrad"},
    {"optimizer.params.differentiable", "differentiating through the update"},
    {"optimizer.params.eps_inside_sqrt", "eps inside the square root"},
    {"optimizer.params.max_grad_norm", "clipping inside the optimizer; use gradient_clipping"},
    {"optimizer.params.maximize", "maximizing the objective"},
    {"pipeline", "pipeline parallelism"},
    {"progressive_layer_drop", "progressive layer dropping"},
    {"quantization", "quantization"},
    {"quantize_training", "quantization"},
    {"sparse_attention", "sparse attention"},
    {"tensor_parallel", "tensor parallelism"},
    {"weight_quantization", "quantization"},
    {"zero_optimization.zero_quantized_gradients", "quantization"},
    {"zero_optimization.zero_quantized_nontrainable_weights", "quantization"},
    {"zero_optimization.zero_quantized_weights", "quantization"},
    {"zero_optimization.zeropp_loco_param", "quantization"},
});

void MarkPlanned(ConfigReader& reader, const std::string& prefix, const auto& names) {
  for (const char* name : names) reader.SetStatus(prefix + name, KeyStatus::kPlanned);
}

// Checks the keys for which IsEnabled does not tell whether the feature is in use.
void RejectUnsupportedValues(ConfigReader& reader) {
  reader.ReadChoice("gradient_allreduce_op", {"mean"});
  if (reader.ReadInteger("sequence_parallel_size", 0) > 1) {
    reader.RejectKey("sequence_parallel_size", "chunktide does not support sequence parallelism");
  }
  // In DeepSpeed, even an empty section enables ZenFlow.
  const std::string zenflow = "zero_optimization.zenflow";
  const auto entry = reader.entries().find(zenflow);
  if (entry == reader.entries().end()
          ? reader.HasKey(zenflow)
          : entry->second.value.isObject() || reader.IsEnabled(zenflow)) {
    reader.RejectKey(zenflow, "chunktide does not support ZenFlow's stale updates");
  }
  reader.SetStatus(zenflow, KeyStatus::kApplied);
}

}  // namespace

void ClassifyOtherKeys(ConfigReader& reader) {
  RejectUnsupportedValues(reader);
  for (const auto& [key, feature] : kUnsupportedKeys) {
    if (reader.IsEnabled(key)) {
      reader.RejectKey(key, absl::StrCat("chunktide does not support ", feature));
    }
    reader.SetStatus(key, KeyStatus::kApplied);
  }
  for (const char* key : kUnsupportedReports) {
    if (reader.IsEnabled(key)) reader.AddWarning(key, "enables an unsupported report");
    reader.SetStatus(key, KeyStatus::kPlanned);
  }
  MarkPlanned(reader, "", kOtherHints);
  for (const char* section : {"bf16.", "bfloat16."}) {
    MarkPlanned(reader, section, kBf16Hints);
    MarkPlanned(reader, section, kIgnoredBf16Keys);
  }
  MarkPlanned(reader, "zero_optimization.", kZeroHints);
  MarkPlanned(reader, "zero_optimization.", kStage3Hints);
  MarkPlanned(reader, "zero_optimization.stage3_", kStage3Hints);
  MarkPlanned(reader, "zero_optimization.offload_optimizer.", kOffloadHints);
  MarkPlanned(reader, "zero_optimization.offload_param.", kOffloadHints);
}

}  // namespace chunktide
