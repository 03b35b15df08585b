#include <atomic>
#include <map>
#include <thread>

#include "base/cgroup.h"
#include "base/directory.h"
#include "base/file.h"
#include "base/launcher_environment.h"
#include "base/status.h"
#include "base/system.h"
#include "base/thread_pool.h"
#include "base/throw.h"
#include "support/status.h"

namespace chunktide {
namespace {

TEST(Bytes, ParsesBinaryAndDecimalUnits) {
  EXPECT_EQ(OrThrow(ParseBytes("8GiB")), GiB(8));
  EXPECT_EQ(OrThrow(ParseBytes(" 1.5 gb ")), Bytes(1'500'000'000));
  EXPECT_EQ(OrThrow(ParseBytes("512M")), MiB(512));
  EXPECT_EQ(OrThrow(ParseBytes("2Ki")), KiB(2));
  EXPECT_EQ(OrThrow(ParseBytes("1e9")), Bytes(1'000'000'000));
  for (const char* invalid : {"", "GiB", "-1", "8 gigs", "1,5GB", "nan", "1e30", "8ib"}) {
    EXPECT_FALSE(ParseBytes(invalid).ok()) << invalid;
  }
  EXPECT_EQ(ToString(MiB(1536)), "1.50 GiB");
}

TEST(ErrorKind, SelectsExceptionTypeRegardlessOfStatusCode) {
  EXPECT_THROW(OrThrow(MakeError(ErrorKind::kOutOfBudget, "message")), OutOfBudget);
  EXPECT_THROW(OrThrow(MakeError(ErrorKind::kCorrupt, "message")), DamagedCheckpoint);
  EXPECT_EQ(GetErrorKind(MakeError(ErrorKind::kFatal, "message")), ErrorKind::kFatal);
  EXPECT_EQ(GetErrorKind(absl::ResourceExhaustedError("message")), ErrorKind::kRecoverable);
}

TEST(ThreadPool, ConcurrentLoopsVisitEachIndexOnce) {
  ThreadPool pool(3);
  std::vector<std::atomic<int>> visits(1001);
  {
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (int iteration = 0; iteration < 50; ++iteration) {
          pool.ParallelFor(1001, 10, [&](int64_t begin, int64_t end) {
            for (; begin < end; ++begin) ++visits[begin];
          });
        }
      });
    }
  }
  EXPECT_EQ(std::count(visits.begin(), visits.end(), 200), 1001);
}

void WriteTestFile(const TempDirectory& root, const std::string& name, const std::string& text) {
  std::filesystem::create_directories((root / name).parent_path());
  ASSERT_OK(WriteFile(root / name, text));
}

TEST(GetAvailableMemory, RespectsLowestCgroupLimit) {
  const TempDirectory root;
  WriteTestFile(root, "proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  EXPECT_EQ(GetAvailableMemory(root.path()), KiB(8000));

  WriteTestFile(root, "proc/self/cgroup", "0::/job/task\n");
  WriteTestFile(root, "sys/fs/cgroup/job/task/memory.max", "max\n");
  WriteTestFile(root, "sys/fs/cgroup/job/memory.max", "5000\n");
  WriteTestFile(root, "sys/fs/cgroup/job/memory.current", "3000\n");
  WriteTestFile(root, "sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 1000\n");
  EXPECT_EQ(GetAvailableMemory(root.path()), Bytes(3000));

  WriteTestFile(root, "proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n");
  WriteTestFile(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
  WriteTestFile(root, "sys/fs/cgroup/memory/memory.usage_in_bytes", "100\n");
  EXPECT_EQ(GetAvailableMemory(root.path()), Bytes(600));
}

TEST(GetAvailableMemory, CountsReclaimableCachesAndRespectsMemoryHigh) {
  const TempDirectory root;
  WriteTestFile(root, "proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  EXPECT_EQ(GetTotalMemory(root.path()), KiB(9000));
  WriteTestFile(root, "proc/self/cgroup", "0::/\n");
  WriteTestFile(root, "sys/fs/cgroup/memory.max", "5000\n");
  WriteTestFile(root, "sys/fs/cgroup/memory.current", "3000\n");
  WriteTestFile(root, "sys/fs/cgroup/memory.stat",
                "anon 1000\ninactive_file 500\nactive_file 1400\nslab_reclaimable 100\n");
  EXPECT_EQ(GetAvailableMemory(root.path()), Bytes(4000));
  WriteTestFile(root, "sys/fs/cgroup/memory.high", "4500\n");
  EXPECT_EQ(GetAvailableMemory(root.path()), Bytes(3500));
  EXPECT_EQ(GetTotalMemory(root.path()), Bytes(4500));

  WriteTestFile(root, "proc/self/cgroup", "4:cpuset,memory:/job\n");
  WriteTestFile(root, "sys/fs/cgroup/cpuset,memory/job/memory.limit_in_bytes", "700\n");
  EXPECT_EQ(GetTotalMemory(root.path()), Bytes(700));
}

TEST(GetAvailableCoreCount, RespectsLowestCpuQuota) {
  const TempDirectory root;
  WriteTestFile(root, "proc/self/cgroup", "0::/pod/container\n");
  WriteTestFile(root, "sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  EXPECT_EQ(ReadCgroupCpuQuota(root.path()), std::nullopt);
  WriteTestFile(root, "sys/fs/cgroup/pod/cpu.max", "750000 100000\n");
  EXPECT_EQ(ReadCgroupCpuQuota(root.path()), 8);

  WriteTestFile(root, "proc/self/cgroup", "3:cpu,cpuacct:/job\n");
  WriteTestFile(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  WriteTestFile(root, "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "50000\n");
  WriteTestFile(root, "sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(GetAvailableCoreCount(root.path()), 1);
}

TEST(File, TransfersThatDirectIoRejectsUsePageCache) {
  const TempDirectory directory;
  const File writer = OrThrow(File::Open(directory / "a", File::kCreateNew));
  writer.BypassCache();
  ASSERT_OK(writer.Write(Bytes(1), "abc", Bytes(3)));
  const File reader = OrThrow(File::Open(directory / "a"));
  reader.BypassCache();
  EXPECT_EQ(OrThrow(reader.ReadString(Bytes(1), Bytes(3))), "abc");
  EXPECT_ERROR(OrThrow(File::Open(directory / "a", File::kCreateNew)), "File exists");
}

TEST(ReplaceFile, OverlappingWritersUseSeparateTemporaryFiles) {
  const TempDirectory directory;
  ASSERT_OK(ReplaceFile(directory / "a", [&](const std::filesystem::path& temporary_path) {
    CT_RETURN_IF_ERROR(WriteFile(temporary_path, "outer"));
    return ReplaceFile(directory / "a", "inner");
  }));
  EXPECT_EQ(OrThrow(ReadFile(directory / "a", KiB(1))), "outer");
  EXPECT_EQ(OrThrow(ListDirectory(directory.path())).size(), 1);
}

TEST(File, ErrorsIncludePathAndCause) {
  const TempDirectory directory;
  EXPECT_ERROR(OrThrow(File::Open(directory / "absent")), "absent: No such file");
  EXPECT_ERROR(OrThrow(File::Open(directory.path())), "not a regular file");
  WriteTestFile(directory, "short", "abc");
  EXPECT_ERROR(OrThrow(OrThrow(File::Open(directory / "short")).ReadString(Bytes(1), Bytes(5))),
               "short: the file is truncated");
  EXPECT_ERROR(OrThrow(ReadFile(directory / "short", Bytes(2))), "the limit is 2 B");
}

using Environment = std::map<std::string, std::string>;

LauncherEnvironment ReadLauncherEnvironment(const Environment& variables) {
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const absl::StatusOr<LauncherEnvironment> launch = LauncherEnvironment::Read();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  return OrThrow(launch);
}

TEST(LauncherEnvironment, SlurmShellHasOneRankButNestedStepHasAll) {
  Environment variables = {
      {"SLURM_STEP_NUM_TASKS", "8"}, {"SLURM_PROCID", "0"}, {"SLURM_PTY_PORT", "4000"}};
  EXPECT_EQ(ReadLauncherEnvironment(variables).world_size, 1);
  variables["SLURM_TASK_PID"] = std::to_string(getpid());
  EXPECT_EQ(ReadLauncherEnvironment(variables).world_size, 8);
}

TEST(LauncherEnvironment, EachSlurmStepHasItsOwnPortAndJobId) {
  Environment variables = {{"SLURM_STEP_NUM_TASKS", "2"},
                           {"SLURM_PROCID", "0"},
                           {"SLURM_JOB_ID", "77"},
                           {"SLURM_STEP_ID", "0"}};
  const LauncherEnvironment first = ReadLauncherEnvironment(variables);
  variables["SLURM_PROCID"] = "1";
  EXPECT_EQ(ReadLauncherEnvironment(variables).port, first.port);
  variables["SLURM_STEP_ID"] = "1";
  EXPECT_NE(ReadLauncherEnvironment(variables).port, first.port);
  EXPECT_NE(ReadLauncherEnvironment(variables).job_id, first.job_id);
  variables["MASTER_PORT"] = "1234";
  EXPECT_EQ(ReadLauncherEnvironment(variables).port, 1234);
}

TEST(LauncherEnvironment, SrunUsesFirstNodeForStoreAndSbatchHasOneRank) {
  const LauncherEnvironment step =
      ReadLauncherEnvironment({{"SLURM_STEP_NUM_TASKS", "16"},
                               {"SLURM_PROCID", "9"},
                               {"SLURM_LOCALID", "1"},
                               {"SLURM_STEP_NODELIST", "rack[2]-gpu[03-05,09],login"}});
  EXPECT_EQ(std::tie(step.rank, step.world_size, step.local_rank, step.host),
            std::tuple(9, 16, 1, "rack2-gpu03"));
  EXPECT_EQ(ReadLauncherEnvironment({{"SLURM_NTASKS", "16"}, {"SLURM_PROCID", "0"}}).world_size, 1);
  EXPECT_ERROR(ReadLauncherEnvironment({{"WORLD_SIZE", "2"}, {"RANK", "2"}}),
               "RANK is \"2\", but must be from 0 to 1");
}

TEST(System, BindsToNumaNodeOnlyIfAffinityMaskOverlapsIt) {
  const TempDirectory root;
  const std::filesystem::path device = root / "sys/bus/pci/devices/0000:3b:00.0";
  std::filesystem::create_directories(device);
  std::jthread([&] {
    const std::string all = GetAffinityString();
    ASSERT_OK(WriteFile(device / "local_cpulist", "1020-1023\n"));
    BindToNumaNode("0000:3B:00.0", root.path());
    EXPECT_EQ(GetAffinityString(), all);
    ASSERT_OK(
        WriteFile(device / "local_cpulist", "1020-1021," + std::to_string(all.rfind('1')) + "\n"));
    BindToNumaNode("0000:3B:00.0", root.path());
    EXPECT_EQ(GetAffinityString().find('1'), all.rfind('1'));
  }).join();
}

}  // namespace
}  // namespace chunktide
