#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chunktide/hyperparameters.h"
#include "chunktide/precision.h"
#include "chunktide/schedule.h"
#include "chunktide/update_rule.h"

namespace c10d {
class ProcessGroup;
}

namespace chunktide {

// Loss scaling, which applies to fp16 only. The fields mean what they do in DeepSpeed.
struct LossScaling {
  double fixed = 0;  // Zero makes the scale dynamic.
  int initial_power = 16;
  int window = 1000;
  int hysteresis = 2;
  bool consecutive_hysteresis = false;
  double minimum = 1;
};

// Constraints on the planner, from PatrickStar's config keys.
struct Placement {
  // Budgets as fractions of total memory. A budget in bytes takes precedence.
  std::optional<double> device_share;
  std::optional<double> host_share;
  // Fraction of the device budget for chunks until the first plan, or always if static_partition.
  std::optional<double> warmup_share;
  bool static_partition = false;
  // Maximum fraction, of the device memory left by activations and weights, for optimizer state.
  std::optional<double> margin_share;
  bool update_on_cpu = false;
  bool cpu_embeddings = false;  // Only the rows that a batch uses are copied to the device.
  bool async_move = true;
};

// Training on several ranks. docs/distributed.md explains it.
struct Distribution {
  // The world size. By default, from the launcher's environment. 1 ignores that environment.
  std::optional<int> ranks;
  // Supplies the ranks and their store instead of the environment. Only the engine's constructor
  // uses it, so the caller's own collectives never mix with the engine's.
  c10d::ProcessGroup* process_group = nullptr;

  int stage = 0;  // ZeRO: 1 shards optimizer state, 2 also gradients, 3 also weights.
  std::optional<Precision> precision;  // Of gradient collectives. By default, the stored dtype.
  bool overlap = true;                 // Whether reductions run during backward, or after it.
  std::optional<int> gpu;              // By default, the local rank.
  bool share_gpu = false;              // A machine's ranks use one GPU, and split its budget.
  double timeout_seconds = 1800;
};

// What the engine prints and writes as it trains. docs/profiling.md explains it.
struct Reports {
  struct Flops {
    int step = 1;    // The step whose FLOPs are counted.
    int depth = -1;  // Of the modules that are ranked. Negative is the innermost.
    int top = 1;
    bool detailed = true;
    std::filesystem::path file;  // If empty, standard output.
  };

  bool wall_clock = false;
  bool recomputation = false;
  bool collectives = false;
  bool each_collective = false;
  std::optional<Flops> flops;
  std::filesystem::path tensorboard;  // An output directory.
  std::filesystem::path profile;      // An output directory.
  int profile_steps = 8;
};

// All settings of an Engine. docs/configuration.md gives the key behind each field.
struct Config {
  // By dotted key, such as {"optimizer.params.lr", "1e-4"}.
  using Values = std::map<std::string, std::string>;

  // Both read DeepSpeed's or PatrickStar's JSON, and throw Error naming the key and line at fault.
  // `overrides` replace the file's values. `defaults` replace those that are "auto" and, outside
  // the scheduler, for those that are absent.
  static Config FromFile(const std::filesystem::path& path, const Values& overrides = {},
                         const Values& defaults = {});
  static Config FromJson(std::string_view json, const Values& overrides = {},
                         const Values& defaults = {});

  // `gradient_precision`, or by default fp32 if there are several micro-batches. OneBitAdam keeps
  // momentum in the gradient buffer, so it always uses fp32.
  Precision GradientPrecision() const {
    if (rule == UpdateRule::kOneBitAdam) return Precision::kFp32;
    return gradient_precision.value_or(gradient_accumulation_steps > 1 ? Precision::kFp32
                                                                       : precision);
  }

  // The samples in one step, over all micro-batches and `distribution.ranks` (by default 1).
  int64_t GetTrainBatchSize() const;

  bool names_optimizer = false;  // Whether the JSON names an optimizer. If not, callers may choose.
  UpdateRule rule = UpdateRule::kAdam;
  Hyperparameters optimizer;
  int64_t freeze_step = 100'000;  // OneBitAdam's updates before it compresses.
  std::optional<Schedule> schedule;
  double gradient_clipping = 1;  // Maximum global L2 norm. 0 disables clipping.
  double gradient_clamp = 0;     // Maximum magnitude of an element after clipping. 0 disables it.

  Precision precision = Precision::kFp32;
  // The dtype in which gradients are accumulated: fp32, or `precision`.
  std::optional<Precision> gradient_precision;
  LossScaling loss_scaling;
  // For the model's caller, such as the Python engine's forward: whether to cast floating-point
  // inputs to `precision`, and whether to run under autocast.
  bool cast_inputs = false;
  bool autocast = false;

  int64_t micro_batch_size = 1;
  int gradient_accumulation_steps = 1;
  int steps_per_print = 1;
  // Whether a data loader built from this config drops the incomplete last batch of each epoch.
  bool dataloader_drop_last = false;

  // In bytes. By default, the available memory.
  std::optional<int64_t> device_budget;
  std::optional<int64_t> host_budget;
  bool offload_optimizer = true;  // Whether gradients and optimizer state may be on the host.
  bool offload_weights = true;
  bool keep_regions = true;  // Whether Recompute may retain activations in free device memory.
  bool use_cuda = true;      // If false, or without a GPU, the device is emulated in RAM.
  Placement placement;

  Distribution distribution;
  Reports reports;
  // Empty for the planner. Otherwise a name from EvictionPolicies().
  std::string eviction_policy;

  // Neither changes a result, and the engine chooses both by default.
  std::optional<int64_t> chunk_size;  // In elements.
  std::optional<int> cpu_threads;

  std::vector<std::string> warnings;  // From parsing the JSON.
};

}  // namespace chunktide
