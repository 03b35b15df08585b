#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include "cuda/engine/native_allocator.h"

namespace chunktide {

// Forwards to the native allocator all the methods that EvictingAllocator does not override.
class ForwardingAllocator : public caching::CUDAAllocator {
 public:
  using CUDAAllocator::recordStream;
  c10::DeleterFnPtr raw_deleter() const override { return inner_.raw_deleter(); }
  void copy_data(void* destination, const void* source, size_t size) const override {
    inner_.copy_data(destination, source, size);
  }
  void raw_delete(void* data) override { inner_.raw_delete(data); }
  void init(int device_count) override { inner_.init(device_count); }
  bool initialized() override { return inner_.initialized(); }
  double getMemoryFraction(c10::DeviceIndex device) override {
    return inner_.getMemoryFraction(device);
  }
  void setMemoryFraction(double fraction, c10::DeviceIndex device) override {
    inner_.setMemoryFraction(fraction, device);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(
      c10::DeviceIndex device) override {
    return inner_.getExpandableSegmentSizes(device);
  }
  void enable(bool value) override { inner_.enable(value); }
  bool isEnabled() const override { return inner_.isEnabled(); }
  void cacheInfo(c10::DeviceIndex device, size_t* largest_block) override {
    inner_.cacheInfo(device, largest_block);
  }
  void* getBaseAllocation(void* data, size_t* size) override {
    return inner_.getBaseAllocation(data, size);
  }
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    inner_.recordStream(data, stream);
  }
  caching::SnapshotInfo snapshot(c10::MempoolId_t pool_id, bool include_traces) override {
    return inner_.snapshot(pool_id, include_traces);
  }
  void releasePool(c10::DeviceIndex device, c10::MempoolId_t pool_id) override {
    inner_.releasePool(device, pool_id);
  }
  int getPoolUseCount(c10::DeviceIndex device, c10::MempoolId_t pool_id) override {
    return inner_.getPoolUseCount(device, pool_id);
  }
  void createOrIncrefPool(c10::DeviceIndex device, c10::MempoolId_t pool_id,
                          std::shared_ptr<CUDAAllocator> allocator) override {
    inner_.createOrIncrefPool(device, pool_id, std::move(allocator));
  }
  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t pool_id, bool use_on_oom) override {
    inner_.setUseOnOOM(device, pool_id, use_on_oom);
  }
  void setNoSplit(c10::DeviceIndex device, c10::MempoolId_t pool_id) override {
    inner_.setNoSplit(device, pool_id);
  }
  bool checkPoolLiveAllocations(c10::DeviceIndex device, c10::MempoolId_t pool_id,
                                const std::unordered_set<void*>& expected) override {
    return inner_.checkPoolLiveAllocations(device, pool_id, expected);
  }
  caching::ShareableHandle shareIpcHandle(void* data) override {
    return inner_.shareIpcHandle(data);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return inner_.getIpcDevPtr(std::move(handle));
  }
  bool isHistoryEnabled() override { return inner_.isHistoryEnabled(); }
  void recordHistory(bool enabled, caching::CreateContextFn context_recorder,
                     size_t max_entry_count, caching::RecordContext when, bool clear_history,
                     const std::vector<std::string>& skipped_actions) override {
    inner_.recordHistory(enabled, context_recorder, max_entry_count, when, clear_history,
                         skipped_actions);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override {
    inner_.recordAnnotation(metadata);
  }
  void pushCompileContext(std::string& metadata) override { inner_.pushCompileContext(metadata); }
  void popCompileContext() override { inner_.popCompileContext(); }
  void setUserMetadata(const std::string& metadata) override { inner_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return inner_.getUserMetadata(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    inner_.attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    inner_.attachAllocatorTraceTracker(std::move(tracker));
  }
  void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex peer) override {
    inner_.enablePeerAccess(device, peer);
  }
  cudaError_t memcpyAsync(void* destination, int destination_device, const void* source,
                          int source_device, size_t size, cudaStream_t stream,
                          bool p2p_enabled) override {
    return inner_.memcpyAsync(destination, destination_device, source, source_device, size, stream,
                              p2p_enabled);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(c10::DeviceIndex device,
                                                              c10::MempoolId_t pool_id) override {
    return inner_.getCheckpointState(device, pool_id);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      c10::DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    return inner_.setCheckpointPoolState(device, std::move(state));
  }
  std::string name() override { return inner_.name(); }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* data) const override {
    return inner_.allocation_stream_info(data);
  }
  void markCaptureBegin(c10::DeviceIndex device) override { inner_.markCaptureBegin(device); }
  void markCaptureEnd(c10::DeviceIndex device) override { inner_.markCaptureEnd(device); }
  bool isCaptureContext(c10::DeviceIndex device) override {
    return inner_.isCaptureContext(device);
  }
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* data) override {
    return inner_.getContextForPointer(data);
  }
  bool supportsUserMetadata() override { return inner_.supportsUserMetadata(); }
  void annotateMemory(const void* data, const std::string& metadata) override {
    inner_.annotateMemory(data, metadata);
  }
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    inner_.attachOomRejectionObserver(std::move(observer));
  }
  void restoreExpandableSegment(
      c10::DeviceIndex device, cudaStream_t stream, c10::MempoolId_t pool_id, bool is_small,
      size_t address, size_t reserve_size, size_t segment_size,
      caching::Expandable_Segments_Handle_Type handle_type,
      const std::vector<std::pair<size_t, size_t>>& mapped_ranges) override {
    inner_.restoreExpandableSegment(device, stream, pool_id, is_small, address, reserve_size,
                                    segment_size, handle_type, mapped_ranges);
  }
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    return inner_.allocateWithAddress(size, address);
  }
#endif

 protected:
  CUDAAllocator& inner() const { return inner_; }

 private:
  CUDAAllocator& inner_ = GetNativeAllocator();
};

}  // namespace chunktide
