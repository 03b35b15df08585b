#include "transfer/async_mover.h"

#include "base/log.h"
#include "base/status.h"

namespace chunktide {

JobHandle AsyncMover::SubmitCopies(Tier source, Tier destination, std::vector<CopyArgs> copies,
                                   Deadline deadline, JobHandles dependencies, BufferId buffer) {
  JobInfo info{.buffer = buffer};
  for (const CopyArgs& copy : copies) info.bytes += copy.size;
  if (std::min(source, destination) == Tier::kDevice) RecordTraffic(destination, info.bytes);
  MemoryTier& lower_tier = *backend_.tiers()[std::to_underlying(std::max(source, destination))];
  const auto direction = destination < source ? CopyDirection::kToUpper : CopyDirection::kFromUpper;
  auto copy_all = [&lower_tier, direction, copies = std::move(copies)] {
    for (const CopyArgs& copy : copies) CT_RETURN_IF_ERROR(lower_tier.Copy(direction, copy));
    return absl::OkStatus();
  };
  JobHandle job = jobs_.Submit(lower_tier.GetQueue(direction), deadline, dependencies,
                               std::move(copy_all), info);
  if (is_blocking_) LogIfError(jobs_.Wait({job}), "a blocking copy");
  return job;
}

}  // namespace chunktide
