#include "config/sections.h"
#include "optim/optimizer.h"

namespace chunktide {

void ReadDistribution(ConfigReader& reader, Config& config, bool is_patrickstar) {
  Distribution& distribution = config.distribution;
  const std::string stage_key = "zero_optimization.stage";
  distribution.ranks = reader.ReadInteger("chunktide.ranks", 1, 1 << 20);
  // PatrickStar shards all model state.
  distribution.stage = reader.ReadInteger(stage_key, 0, 3).value_or(is_patrickstar ? 3 : 0);
  if (GetOptimizer(config.rule).compresses_momentum && std::exchange(distribution.stage, 0) > 0) {
    reader.SetStatus(stage_key, KeyStatus::kPlanned, /*force=*/true);
    reader.AddWarning(stage_key,
                      "has no effect with OneBitAdam, whose state is replicated on every rank");
  }

  SetIfPresent(distribution.overlap, reader.ReadBool("chunktide.overlap_reductions"));
  SetIfPresent(distribution.timeout_seconds, reader.ReadNumber("chunktide.timeout", {1, 1e7}));
  // Launchers pass -1 for an unspecified GPU.
  if (const auto gpu = reader.ReadInteger("chunktide.gpu", -1, 127); gpu >= 0) {
    distribution.gpu = gpu;
  }
  for (const char* key :
       {"chunktide.share_gpu", "use_fake_dist", "client.mem_tracer.use_fake_dist"}) {
    distribution.share_gpu |= reader.ReadBool(key) == true;
  }
}

}  // namespace chunktide
