#include "chunk/chunk_manager.h"

#include <cstring>
#include <latch>

#include "backend/host_backend.h"
#include "base/system.h"
#include "support/chunk_manager_auditor.h"
#include "support/fault_injecting_backend.h"
#include "support/file_tier.h"
#include "support/status.h"

namespace chunktide {
namespace {

// The device has space for two buffers, and the host for three.
class ChunkManagerTest : public ::testing::Test {
 protected:
  explicit ChunkManagerTest(int storage_buffer_count = 0)
      : host_backend_({.device_capacity = size_ * 2, .host_capacity = size_ * 3},
                      size_ * storage_buffer_count) {
    faults_->SetOptions({.max_delay = std::chrono::microseconds(500), .poison = true});
  }

  std::byte* AccessOnDevice(BufferId id, Access access) {
    OrThrow(chunks_.RunInline({{id, Tier::kDevice, access}}, absl::OkStatus));
    return chunks_.buffer(id).data(Tier::kDevice);
  }
  BufferId CreateFilledBuffer(int value, Deadline next_use) {
    const BufferId id = chunks_.CreateBuffer(size_);
    chunks_.SetNextUse(id, next_use);
    std::memset(AccessOnDevice(id, Access::kWrite), value, size_.size());
    return id;
  }
  int ReadValue(BufferId id) {
    return static_cast<int>(AccessOnDevice(id, Access::kRead)[size_.count() - 1]);
  }

  const Bytes size_ = GetPageSize();
  const std::shared_ptr<FaultInjector> faults_ = std::make_shared<FaultInjector>();
  FileTierBackend<HostBackend> host_backend_;
  FaultInjectingBackend backend_{host_backend_, faults_};
  ChunkManager chunks_{backend_};
};

TEST_F(ChunkManagerTest, NewBufferReadsAsZeros) {
  EXPECT_EQ(ReadValue(chunks_.CreateBuffer(size_)), 0);
}

TEST_F(ChunkManagerTest, EvictsLatestNextUseAndKeepsItsData) {
  const BufferId late = CreateFilledBuffer(1, 9);
  const BufferId early = CreateFilledBuffer(2, 1);
  CreateFilledBuffer(3, 5);
  EXPECT_FALSE(chunks_.buffer(late).is_valid(Tier::kDevice));
  EXPECT_TRUE(chunks_.buffer(early).is_valid(Tier::kDevice));
  EXPECT_EQ(ReadValue(late), 1);
}

TEST_F(ChunkManagerTest, DoesNotWriteBackCleanBuffer) {
  const BufferId id = CreateFilledBuffer(1, 0);
  for (int iteration = 0; iteration < 3; ++iteration) {
    ASSERT_OK(chunks_.Evict(id, Tier::kDevice, 0));
    EXPECT_EQ(ReadValue(id), 1);
  }
  const PerTier<Bytes> traffic = chunks_.mover().ResetTraffic();
  EXPECT_EQ(traffic[Tier::kHost], size_);
  EXPECT_EQ(traffic[Tier::kDevice], size_ * 3);
}

TEST_F(ChunkManagerTest, ReportsSizesIfAllDeviceBuffersAreInUse) {
  const BufferId first = CreateFilledBuffer(1, 9);
  const BufferGuard first_guard(chunks_, first);
  const BufferGuard second_guard(chunks_, CreateFilledBuffer(2, 9));
  EXPECT_ERROR(CreateFilledBuffer(3, 0), "at least " + ToString(size_ * 3) + " is needed and " +
                                             ToString(size_ * 2) + " is available");
  EXPECT_EQ(ReadValue(first), 1);
}

TEST_F(ChunkManagerTest, ResizeKeepsHostAllocationIfLargeEnough) {
  const BufferId id = CreateFilledBuffer(1, 0);
  chunks_.SetKeepHostAllocation(id, true);
  ASSERT_OK(chunks_.Evict(id, Tier::kDevice, 0));
  const std::byte* host_data = chunks_.buffer(id).data(Tier::kHost);
  chunks_.Discard(id);
  for (const Bytes size : {size_ / 2, size_}) {
    chunks_.ResizeBuffer(id, size);
    EXPECT_EQ(chunks_.buffer(id).data(Tier::kHost), host_data);
  }
  chunks_.ResizeBuffer(id, size_ * 2);
  EXPECT_EQ(chunks_.buffer(id).data(Tier::kHost), nullptr);
}

TEST_F(ChunkManagerTest, FreesRedundantHostReplicasBeforeFailing) {
  std::vector<BufferId> ids;
  for (int value = 1; value <= 4; ++value) ids.push_back(CreateFilledBuffer(value, value));
  for (int index = 0; index < 12; ++index) EXPECT_EQ(ReadValue(ids[index % 4]), 1 + index % 4);
  CreateFilledBuffer(5, 5);
  EXPECT_THROW(CreateFilledBuffer(6, 6), OutOfBudget);
}

TEST_F(ChunkManagerTest, SubmitOrdersWriteAfterReadButNotReadAfterRead) {
  const BufferId id = CreateFilledBuffer(1, 0);
  std::latch latch(1);
  const auto submit_blocked_read = [&](const JobHandle& dependency) {
    return chunks_.jobs().Submit(QueueId::kCpu, 0, {dependency}, [&] {
      latch.wait();
      return absl::OkStatus();
    });
  };
  EXPECT_OK(chunks_.Submit({{id, Tier::kDevice, Access::kRead}}, 0, submit_blocked_read).status());
  for (const Access access : {Access::kRead, Access::kWrite}) {
    const auto check_dependency = [&](const JobHandle& dependency) {
      EXPECT_EQ(dependency.is_done(), access == Access::kRead);
      return dependency;
    };
    EXPECT_OK(chunks_.Submit({{id, Tier::kDevice, access}}, 0, check_dependency).status());
  }
  latch.count_down();
  ASSERT_OK(chunks_.jobs().Drain());
  EXPECT_EQ(ChunkManagerAuditor::AuditInvariants(chunks_).use_count, 0);
}

class ThreeTierTest : public ChunkManagerTest {
 protected:
  ThreeTierTest() : ChunkManagerTest(/*storage_buffer_count=*/12) {}
};

TEST_F(ThreeTierTest, RandomAccessesKeepDataThatExceedsDeviceAndHost) {
  std::vector<BufferId> ids;
  std::vector<int> expected(10);
  ids.reserve(expected.size());
  for (const int value : expected) ids.push_back(CreateFilledBuffer(value, 0));
  std::mt19937 random(1);
  for (int iteration = 0; iteration < 300; ++iteration) {
    const size_t index = random() % ids.size();
    chunks_.SetNextUse(ids[index], static_cast<Deadline>(random() % 100));
    ASSERT_EQ(ReadValue(ids[index]), expected[index]) << "iteration " << iteration;
    if (random() % 2 == 0) continue;
    expected[index] = iteration % 128;
    std::memset(AccessOnDevice(ids[index], Access::kWrite), expected[index], size_.size());
  }
  const PerTier<Bytes> allocated_bytes =
      ChunkManagerAuditor::AuditInvariants(chunks_).allocated_bytes;
  for (const Tier tier : kTiers) {
    EXPECT_EQ(allocated_bytes[tier], chunks_.budget(tier).usage().total());
  }
  EXPECT_GE(allocated_bytes[Tier::kStorage], size_ * 5);
}

}  // namespace
}  // namespace chunktide
