#include "distributed/sharded_parameter_store.h"

#include "backend/host_backend.h"
#include "base/throw.h"
#include "support/status.h"
#include "support/thread_ranks.h"

namespace chunktide {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

std::unique_ptr<Runtime> CreateSmallRuntime(Backend& backend, Collectives& collectives) {
  return OrThrow(CreateRuntime(backend, {{"weight", 256}}, Config(), {}, &collectives));
}

TEST(ShardedParameterStore, MismatchedRequestsAreRecoverable) {
  const auto errors = RunRanks(2, [](Collectives& collectives) {
    HostBackend backend({.device_capacity = MiB(16), .host_capacity = MiB(16)});
    const auto runtime = CreateSmallRuntime(backend, collectives);
    RankGroup& group = runtime->rank_group();
    const int rank = collectives.rank_info().rank;
    const absl::Status status =
        rank == 0 ? group.AllGatherStrings("").status() : runtime->BeginBackward().status();
    EXPECT_FALSE(status.ok());
    EXPECT_EQ(GetErrorKind(status), ErrorKind::kRecoverable);
    EXPECT_THAT(OrThrow(group.AllGatherStrings(std::to_string(rank))), ElementsAre("0", "1"));
  });
  EXPECT_THAT(errors, Each(""));
}

TEST(ShardedParameterStore, FailedCollectiveIsFatal) {
  const auto errors = RunRanks(2, [](Collectives& collectives) {
    if (collectives.rank_info().rank == 1) return;
    HostBackend backend({.device_capacity = MiB(16), .host_capacity = MiB(16)});
    const auto runtime = CreateSmallRuntime(backend, collectives);
    EXPECT_EQ(GetErrorKind(runtime->BeginBackward().status()), ErrorKind::kFatal);
    EXPECT_ERROR(OrThrow(runtime->CheckIdle("Engine::Save", /*between_steps=*/true)),
                 "no longer usable");
  });
  EXPECT_THAT(errors, Each(""));
}

}  // namespace
}  // namespace chunktide
