// What every backend must do.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "backend/host_backend.h"
#include "kernel/cpu.h"
#include "kernel/sizes.h"
#include "support/kernel_state.h"
#include "support/lazy_stream_backend.h"
#include "support/status.h"

#ifdef CHUNKTIDE_HAS_CUDA
#include "cuda/cuda_backend.h"
#endif

namespace chunktide {
namespace {

std::unique_ptr<Backend> MakeCudaBackend([[maybe_unused]] const Backend::Options& options) {
#ifdef CHUNKTIDE_HAS_CUDA
  if (int count = 0; cudaGetDeviceCount(&count) == cudaSuccess && count > 0) {
    return OrThrow(CudaBackend::Create(
        0, cudaStreamLegacy, options, [](Bytes size) -> absl::StatusOr<Allocation> {
          void* data = nullptr;
          CT_RETURN_IF_ERROR(ToStatus(cudaMalloc(&data, size.size()), "allocating"));
          return Allocation(static_cast<std::byte*>(data), size,
                            [](std::byte* base) { EXPECT_EQ(cudaFree(base), cudaSuccess); });
        }));
  }
#endif
  return nullptr;
}

class BackendContract : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "host") backend_ = std::make_unique<HostBackend>(options_);
    if (GetParam() == "lazy_stream") backend_ = std::make_unique<LazyStreamBackend>(options_);
    if (GetParam() == "cuda") backend_ = MakeCudaBackend(options_);
    if (backend_ != nullptr) return;
    ASSERT_EQ(GetEnvironmentInteger("CHUNKTIDE_REQUIRE_GPU", 0), 0) << "there is no GPU";
    GTEST_SKIP() << "there is no GPU";
  }

  // Runs `work` on another stream and thread, after the compute stream's work so far.
  void RunOnWorker(Stream stream, const std::function<absl::Status()>& work) {
    const auto event = OrThrow(backend_->RecordEvent());
    std::jthread([&] {
      EXPECT_OK(backend_->WaitForEvent(stream, *event));
      EXPECT_OK(work());
      EXPECT_OK(backend_->Synchronize(stream));
    }).join();
  }

  // `state` after `kernel` has run on a copy of it on the device.
  KernelState RunOnDevice(KernelState state,
                          const std::function<absl::Status(std::byte*)>& kernel) {
    const Allocation device = OrThrow(backend_->budget(Tier::kDevice).Allocate(state.size()));
    EXPECT_OK(
        backend_->Launch(Stream::kCompute, CopyArgs{device.data(), state.data(), state.size()}));
    EXPECT_OK(kernel(device.data()));
    EXPECT_OK(
        backend_->Launch(Stream::kCompute, CopyArgs{state.data(), device.data(), state.size()}));
    EXPECT_OK(backend_->Synchronize(Stream::kCompute));
    return state;
  }

  const Backend::Options options_{
      .device_capacity = MiB(64), .host_capacity = MiB(64), .thread_count = 2};
  std::unique_ptr<Backend> backend_;
};

TEST_P(BackendContract, BudgetsEnforceCapacityAndRecoverFreedBytes) {
  for (BudgetedAllocator* budget :
       {&backend_->budget(Tier::kDevice), &backend_->budget(Tier::kHost)}) {
    {
      const Allocation large = OrThrow(budget->Allocate(MiB(63)));
      EXPECT_TRUE(IsOutOfBudget(budget->Allocate(MiB(1) + Bytes(1)).status()));
      EXPECT_FALSE(budget->TryChargeActivation(MiB(2)));
      EXPECT_EQ(budget->free_bytes(), MiB(1));
    }
    EXPECT_EQ(budget->free_bytes(), MiB(64));
    EXPECT_EQ(budget->ResetPeak(), MiB(63));
    EXPECT_EQ(budget->ResetPeak(), Bytes());
  }
}

TEST_P(BackendContract, EventsOrderWorkAcrossStreams) {
  const Bytes size = MiB(16);
  const Allocation device = OrThrow(backend_->budget(Tier::kDevice).Allocate(size));
  const Allocation host = OrThrow(backend_->budget(Tier::kHost).Allocate(size));
  std::memset(host.data(), 7, size.size());
  RunOnWorker(Stream::kH2d, [&] {
    return backend_->Launch(Stream::kH2d, CopyArgs{device.data(), host.data(), size});
  });
  ASSERT_OK(backend_->Launch(Stream::kCompute, ZeroArgs{device.data(), size / 2}));
  std::memset(host.data(), 1, size.size());
  RunOnWorker(Stream::kD2h, [&] {
    return backend_->Launch(Stream::kD2h, CopyArgs{host.data(), device.data(), size});
  });
  EXPECT_EQ(std::count(host.data(), host.data() + size / 2, std::byte{0}), size.count() / 2);
  EXPECT_EQ(std::count(host.data() + size / 2, host.data() + size, std::byte{7}), size.count() / 2);
  EXPECT_FALSE(backend_->pinning_failed());
}

TEST_P(BackendContract, ArraysAreSummedInOrderAndRoundedOnce) {
  // In bf16 the ones would be lost, and in another order the last would not.
  constexpr int64_t kCount = 37;
  const std::vector<float> terms = {256, 1, 1, 0x1p-20F, -256};
  std::vector<float> values;
  for (const float term : terms) values.insert(values.end(), kCount, term);
  std::vector<Bf16> rounded(values.size());
  FromFloat(Precision::kBf16, values.data(), std::ssize(values), rounded.data());

  const Allocation device = OrThrow(backend_->budget(Tier::kDevice).Allocate(KiB(2)));
  std::byte* const sum = device.data() + KiB(1);
  ASSERT_OK(backend_->Launch(Stream::kCompute, CopyArgs{device.data() + 2, rounded.data(),
                                                        Bytes(2) * std::ssize(rounded)}));
  for (const Precision dtype : {Precision::kFp32, Precision::kBf16, Precision::kFp16}) {
    RunOnWorker(Stream::kCollective, [&] {
      return backend_->Launch(Stream::kCollective,
                              SumArgs{Precision::kBf16, dtype, kCount, device.data() + 2, sum, 5});
    });
    std::vector<float> stored(kCount);
    ASSERT_OK(backend_->Launch(Stream::kCompute,
                               CopyArgs{stored.data(), sum, GetByteSize(dtype) * kCount}));
    ASSERT_OK(backend_->Synchronize(Stream::kCompute));
    values.resize(kCount);
    ToFloat(dtype, stored.data(), kCount, values.data());
    EXPECT_THAT(values, ::testing::Each(2));
  }
}

TEST_P(BackendContract, KernelsMatchCpuBitwise) {
  for (const StateDtypes dtypes : kAllDtypes) {
    for (const int64_t count : {1, 7, 8192, 300'003}) {
      const KernelState before(dtypes, count);
      // Adam, SGD, LAMB, and the two forms of accumulation.
      const auto list_cases = [&](std::byte* base) {
        const std::vector<UpdateArgs> lamb = before.GetLambLaunches(base);
        return std::vector<std::vector<StreamOperation>>{{before.GetUpdateArgs(base)},
                                                         {before.GetSgdArgs(base)},
                                                         {lamb.begin(), lamb.end()},
                                                         {before.GetAccumulateArgs(base, true)},
                                                         {before.GetAccumulateArgs(base, false)}};
      };
      KernelState expected = before;
      for (size_t index = 0; index < list_cases(expected.data()).size(); ++index) {
        expected = before;
        const auto cpu_cases = list_cases(expected.data());
        for (const StreamOperation& launch : cpu_cases[index]) {
          RunOnCpu(backend_->thread_pool(), launch);
        }
        const KernelState actual = RunOnDevice(before, [&](std::byte* base) {
          absl::Status status;
          const auto device_cases = list_cases(base);
          for (const StreamOperation& launch : device_cases[index]) {
            status.Update(backend_->Launch(Stream::kCompute, launch));
          }
          return status;
        });
        EXPECT_TRUE(actual == expected) << "case " << index << ", " << count << " elements";
      }
    }
  }
}

TEST_P(BackendContract, ElapsedTimeIsNotNegative) {
  const auto first = OrThrow(backend_->RecordEvent());
  const auto second = OrThrow(backend_->RecordEvent());
  EXPECT_GE(OrThrow(backend_->GetElapsedSeconds(*first, *second)), 0);
}

TEST(Backend, HostMemoryIsPageableIfPinningFails) {
  struct UnpinnableBackend : HostBackend {
    using HostBackend::HostBackend;

   private:
    absl::StatusOr<Allocation> Pin(Allocation& /*mapping*/) override {
      return absl::InternalError("cannot pin");
    }
  };
  const UnpinnableBackend backend({.host_capacity = MiB(1)});
  EXPECT_EQ(OrThrow(backend.budget(Tier::kHost).Allocate(KiB(64))).size(), KiB(64));
  EXPECT_TRUE(backend.pinning_failed());
}

TEST_P(BackendContract, ForkedChildDoesNotInheritHostMemory) {
  const Allocation host = OrThrow(backend_->budget(Tier::kHost).Allocate(MiB(4)));
  const pid_t child = fork();
  if (child == 0) _exit(msync(host.data(), host.size().size(), MS_ASYNC) == 0 ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(msync(host.data(), host.size().size(), MS_ASYNC), 0);
}

INSTANTIATE_TEST_SUITE_P(, BackendContract, ::testing::Values("host", "lazy_stream", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace chunktide
