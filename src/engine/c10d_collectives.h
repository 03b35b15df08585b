#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "chunktide/config.h"
#include "distributed/collectives.h"
#include "engine/failure_detector.h"

namespace chunktide {

class CommBackend;

// Collectives over c10d. It creates its own process groups, even if the caller has one, because the
// engine's collectives run on a different thread from the caller's.
class C10dCollectives final : public Collectives {
 public:
  // Returns null if the world size is 1. Throws if a rank does not join within the timeout.
  static std::unique_ptr<C10dCollectives> Create(const Distribution& distribution);
  ~C10dCollectives() override;

  // All ranks must call these three, which throw on failure.
  Rendezvous GetRendezvous(const std::string& name) const { return rendezvous_.AddPrefix(name); }
  void UseGlooForDevice();
  // Returns this rank's portion of the cores in its affinity mask.
  int ComputeLocalCoreCount();

  void SetDeviceBackend(std::unique_ptr<CommBackend> backend);

  const RankInfo& rank_info() const override { return rank_info_; }
  absl::Status AllGather(CommDevice comm_device, void* destination, const void* source,
                         Bytes size) override;
  absl::Status AllToAll(CommDevice comm_device, void* destination, const void* source,
                        std::span<const Bytes> sizes) override;
  absl::Status Broadcast(void* data, Bytes size) override;

 private:
  C10dCollectives(Rendezvous rendezvous, const RankInfo& rank_info);

  std::unique_ptr<CommBackend> MakeGlooBackend(const std::string& name);
  CommBackend& GetBackend(CommDevice comm_device) const {
    return comm_device == CommDevice::kHost ? *host_backend_ : *device_backend_;
  }
  at::Tensor WrapBytes(CommDevice comm_device, const void* data, Bytes size) const;
  absl::Status RunCollective(CommDevice comm_device, auto launch);
  std::string DescribeFailure(const std::exception& error);

  const Rendezvous rendezvous_;
  RankInfo rank_info_;
  FailureDetector failure_detector_{GetRendezvous("failure_detector"), rank_info_};
  std::unique_ptr<CommBackend> device_backend_;
  std::unique_ptr<CommBackend> host_backend_;
};

}  // namespace chunktide
