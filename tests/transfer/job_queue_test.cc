#include "transfer/job_queue.h"

#include <latch>

#include "backend/host_backend.h"
#include "support/status.h"

namespace chunktide {
namespace {

class JobQueueTest : public ::testing::Test {
 protected:
  std::function<absl::Status()> MakeAppendJob(char letter) {
    return [this, letter] {
      order_ += letter;
      return absl::OkStatus();
    };
  }
  JobHandle SubmitBlockedJob(QueueId queue) {
    return jobs_->Submit(queue, 0, {}, [this] {
      latch_.wait();
      return absl::OkStatus();
    });
  }

  std::string order_;
  std::latch latch_{1};
  HostBackend backend_{{}};
  const std::unique_ptr<JobQueue> jobs_ = JobQueue::Create(backend_);
};

TEST_F(JobQueueTest, RunsEarliestDeadlineFirst) {
  SubmitBlockedJob(QueueId::kH2d);
  jobs_->Submit(QueueId::kH2d, 3, {}, MakeAppendJob('c'));
  jobs_->Submit(QueueId::kH2d, 1, {}, MakeAppendJob('a'));
  jobs_->Submit(QueueId::kH2d, 1, {}, MakeAppendJob('b'));
  latch_.count_down();
  ASSERT_OK(jobs_->Drain());
  EXPECT_EQ(order_, "abc");
}

TEST_F(JobQueueTest, BlockedJobDoesNotDelayItsQueue) {
  const JobHandle blocked =
      jobs_->Submit(QueueId::kH2d, 0, {SubmitBlockedJob(QueueId::kCpu)}, MakeAppendJob('b'));
  const JobHandle independent = jobs_->Submit(QueueId::kH2d, 9, {}, MakeAppendJob('a'));
  const JobHandle both = jobs_->Join({blocked, independent});
  ASSERT_OK(jobs_->Wait({independent}));
  EXPECT_FALSE(both.is_done());
  latch_.count_down();
  ASSERT_OK(jobs_->Wait({both}));
  EXPECT_EQ(order_, "ab");
}

TEST_F(JobQueueTest, WorkerExceptionIsFatalAndDoesNotHang) {
  const JobHandle failed = jobs_->Submit(
      QueueId::kCpu, 0, {}, []() -> absl::Status { throw std::runtime_error("the cause"); });
  const JobHandle later = jobs_->Submit(QueueId::kD2h, 0, {failed}, MakeAppendJob('x'));
  EXPECT_ERROR(OrThrow(jobs_->Wait({later})),
               "no longer usable, because a copy or an update failed: the cause");
  EXPECT_EQ(GetErrorKind(jobs_->RunInline({}, MakeAppendJob('y'))), ErrorKind::kFatal);
  EXPECT_EQ(order_, "");
}

}  // namespace
}  // namespace chunktide
