#include <algorithm>
#include <limits>
#include <numeric>

#include "config/sections.h"

namespace chunktide {

void ReadBatch(ConfigReader& reader, Config& config) {
  const std::string total_key = "train_batch_size";
  const std::string micro_key = "train_micro_batch_size_per_gpu";
  const std::string steps_key = "gradient_accumulation_steps";
  const std::optional<int> total = reader.ReadInteger(total_key, 1);
  std::optional<int> micro_size = reader.ReadInteger(micro_key, 1);
  std::optional<int> step_count = reader.ReadInteger(steps_key, 1);
  const int world_size = config.distribution.ranks.value_or(1);
  const int rank_total = std::max(total.value_or(1) / world_size, 1);
  if (total) {
    // The derived sizes are valid only for this world size.
    config.distribution.ranks = world_size;
    // An overridden total keeps the file's micro-batch size if possible, since that fits in memory.
    if (reader.IsOverridden(total_key) && !reader.IsOverridden(micro_key)) {
      if (reader.IsOverridden(steps_key)) {
        micro_size.reset();
      } else if (micro_size) {
        micro_size = std::gcd(*micro_size, rank_total);
        step_count.reset();
      }
    }
    if (!micro_size) micro_size = rank_total / step_count.value_or(1);
    if (!step_count) step_count = rank_total / std::max(*micro_size, 1);
  }
  config.micro_batch_size = micro_size.value_or(1);
  config.gradient_accumulation_steps = step_count.value_or(1);
  if (total && (*total % world_size != 0 ||
                rank_total != config.micro_batch_size * config.gradient_accumulation_steps)) {
    reader.AddError(total_key, "is ", *total, ", but must be ", micro_key, " (",
                    config.micro_batch_size, ") x ", steps_key, " (",
                    config.gradient_accumulation_steps, ") x the number of ranks (", world_size,
                    ")");
  }
  SetIfPresent(config.dataloader_drop_last, reader.ReadBool("dataloader_drop_last"));
  // Configs disable printing with zero, a very large number or infinity.
  constexpr double kNever = std::numeric_limits<int>::max();
  const double interval =
      reader.ReadNumber("steps_per_print", {.max = std::numeric_limits<double>::infinity()})
          .value_or(1);
  config.steps_per_print = static_cast<int>(interval < 1 ? kNever : std::min(interval, kNever));
  if (reader.ReadBool("managed_gradient_accumulation") == false) {
    reader.RejectKey("managed_gradient_accumulation",
                     "set each accumulation boundary through the engine instead");
  }
}

}  // namespace chunktide
