#include <limits>

#include "config/sections.h"

namespace chunktide {
namespace {

// Returns whether offloading is allowed. `legacy_key` is the flag that `section` superseded.
bool ReadOffload(ConfigReader& reader, const std::string& section, const std::string& legacy_key) {
  const std::string key = absl::StrCat("zero_optimization.", section, ".device");
  const std::optional<size_t> device = reader.ReadChoice(key, {"none", "cpu", "nvme"});
  if (device == 2) reader.AddWarning(key, "is \"nvme\", but host memory is used instead");
  const std::optional<bool> legacy_flag = reader.ReadBool("zero_optimization." + legacy_key);
  return device ? *device != 0 : legacy_flag.value_or(true);
}

// Reads a flag for a feature that is always on, so false has no effect.
void ReadAlwaysOnFlag(ConfigReader& reader, const std::string& key) {
  if (reader.ReadBool(key) == false) reader.SetStatus(key, KeyStatus::kPlanned, /*force=*/true);
}

void ReadPatrickStarMemory(ConfigReader& reader, Config& config) {
  const std::string prefix = "client.mem_tracer.";
  const auto read_fraction = [&](const char* name) {
    return reader.ReadNumber(prefix + name, {.max = 1});
  };
  Placement& placement = config.placement;
  config.chunk_size = reader.ReadInteger("default_chunk_size", 1, std::numeric_limits<int>::max());
  SetIfPresent(placement.cpu_embeddings, reader.ReadBool("use_cpu_embedding"));
  // With several ranks, an embedding's full gradient is reduced, so CPU embeddings have no effect.
  if (config.distribution.ranks > 1) {
    reader.SetStatus("use_cpu_embedding", KeyStatus::kPlanned, /*force=*/true);
  }
  placement.device_share = read_fraction("overall_gpu_mem_ratio");
  placement.host_share = read_fraction("overall_cpu_mem_ratio");
  placement.warmup_share = read_fraction("warmup_gpu_chunk_mem_ratio");
  placement.margin_share = read_fraction("margin_use_ratio");
  SetIfPresent(placement.static_partition, reader.ReadBool(prefix + "with_static_partition"));
  SetIfPresent(placement.async_move, reader.ReadBool("client.opts.with_async_move"));
  if (placement.static_partition && !placement.warmup_share) {
    reader.AddWarning(prefix + "with_static_partition",
                      "has no effect without warmup_gpu_chunk_mem_ratio");
  }
  // The allocator always records the peak memory between trace events.
  ReadAlwaysOnFlag(reader, prefix + "use_async_mem_monitor");
  for (const char* key :
       {"release_after_init", "client.opts.with_mem_cache", "client.opts.with_mem_saving_comm"}) {
    reader.ReadBool(key);
    reader.SetStatus(key, KeyStatus::kPlanned, /*force=*/true);
  }
}

}  // namespace

void ReadMemory(ConfigReader& reader, Config& config) {
  ReadPatrickStarMemory(reader, config);
  config.offload_optimizer = ReadOffload(reader, "offload_optimizer", "cpu_offload");
  config.offload_weights = ReadOffload(reader, "offload_param", "cpu_offload_param");
  // Checkpoint inputs can always be offloaded to the host.
  ReadAlwaysOnFlag(reader, "activation_checkpointing.cpu_checkpointing");

  config.device_budget = reader.ReadSize("chunktide.device_budget").transform(&Bytes::count);
  config.host_budget = reader.ReadSize("chunktide.host_budget").transform(&Bytes::count);
  SetIfPresent(config.keep_regions, reader.ReadBool("chunktide.keep_regions"));
  SetIfPresent(config.use_cuda, reader.ReadBool("chunktide.use_cuda"));
  SetIfPresent(config.chunk_size, reader.ReadInteger("chunktide.chunk_size", 1));
  SetIfPresent(config.eviction_policy, reader.ReadString("chunktide.eviction_policy"));
  SetIfPresent(config.cpu_threads, reader.ReadInteger("chunktide.cpu_threads", 1, 4096));
  if (config.placement.update_on_cpu && !config.offload_optimizer) {
    reader.AddError("optimizer.params.use_hybrid_adam",
                    "selects CPU updates, which contradicts offload_optimizer");
  }
}

}  // namespace chunktide
