// Compares saving and loading with the disk's raw throughput: direct I/O of the same number of
// bytes from four threads.
#include <ATen/ops/randn.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/file.h"
#include "base/thread_pool.h"
#include "base/throw.h"
#include "chunktide/chunktide.h"
#include "timing.h"

namespace chunktide::bench {
namespace {

namespace fs = std::filesystem;

constexpr Bytes kBlockSize = MiB(4);
constexpr int kThreadCount = 4;
constexpr int64_t kTensorElementCount = 1 << 23;

void TransferFile(const fs::path& path, Bytes size, bool write, std::byte* buffers) {
  const File file = OrThrow(File::Open(path, write ? File::kTruncate : File::kRead));
  file.BypassCache();
  if (write) file.Reserve(size);
  ThreadPool(kThreadCount).ParallelFor(kThreadCount, 1, [&](int64_t thread, int64_t /*end*/) {
    std::byte* buffer = buffers + kBlockSize * thread;
    for (Bytes offset = kBlockSize * thread; offset < size; offset += kBlockSize * kThreadCount) {
      OrThrow(write ? file.Write(offset, buffer, kBlockSize)
                    : file.Read(offset, kBlockSize, buffer));
    }
  });
  if (write) OrThrow(file.Sync());
}

void RunBenchmark(const fs::path& directory, int tensor_count, const Config& config) {
  const auto make_model = [&] {
    ModelTensors model;
    for (int i = 0; i < tensor_count; ++i) {
      model.weights.emplace_back(std::to_string(i),
                                 Placeholder({kTensorElementCount}).requires_grad_());
    }
    return model;
  };
  const ModelTensors model = make_model();
  Engine engine(model, config);
  const at::Tensor values = at::randn({kTensorElementCount});
  for (const auto& [name, weight] : model.weights) {
    for (const Part part : {Part::kMaster, Part::kMoment1, Part::kMoment2}) {
      engine.Write(weight, part, values);
    }
  }

  const Bytes size(12 * kTensorElementCount * tensor_count);
  const at::Tensor memory = at::randn({(kBlockSize * (kThreadCount + 1)).count() / 4});
  auto* buffers = static_cast<std::byte*>(memory.mutable_data_ptr());
  buffers += -reinterpret_cast<uintptr_t>(buffers) % File::kDirectAlignment.size();
  std::map<std::string, std::vector<double>> times;
  for (int repetition = 0; repetition < 5; ++repetition) {
    fs::remove_all(directory);
    fs::create_directories(directory);
    times["write"].push_back(
        MeasureSeconds([&] { TransferFile(directory / "raw", size, /*write=*/true, buffers); }));
    times["read"].push_back(
        MeasureSeconds([&] { TransferFile(directory / "raw", size, /*write=*/false, buffers); }));
    fs::remove(directory / "raw");
    times["save"].push_back(MeasureSeconds([&] { engine.Save(directory); }));
    times["load over existing state"].push_back(MeasureSeconds([&] { engine.Load(directory); }));
    Engine new_engine(make_model(), config);
    times["load into a new engine"].push_back(MeasureSeconds([&] { new_engine.Load(directory); }));
  }
  fs::remove_all(directory);
  for (auto& [name, seconds] : times) {
    const double disk_seconds =
        ComputeMedian(times[name == "save" || name == "write" ? "write" : "read"]);
    absl::PrintF("%-26s %5.2f GB/s  %3.0f%% of the disk\n", name,
                 size.ToDouble() / ComputeMedian(seconds) / 1e9,
                 100 * disk_seconds / ComputeMedian(seconds));
  }
}

}  // namespace
}  // namespace chunktide::bench

int main(int argc, char** argv) try {
  CLI::App app("Times checkpoints against the disk");
  app.option_defaults()->always_capture_default();
  std::string directory = ".";
  std::string config = R"({"bf16": {"enabled": true}, "chunktide": {"device_budget": "256MiB"}})";
  int tensor_count = 16;
  app.add_option("--directory", directory, "A directory on the disk to measure")
      ->check(CLI::ExistingDirectory);
  app.add_option("--tensors", tensor_count, "Number of tensors, of 8M parameters each")
      ->check(CLI::PositiveNumber);
  app.add_option("--config", config, "A config, as JSON text");
  CLI11_PARSE(app, argc, argv);
  std::string temporary_directory = directory + "/checkpoint-bench-XXXXXX";
  if (mkdtemp(temporary_directory.data()) == nullptr) {
    throw chunktide::Error("cannot write to " + directory);
  }
  chunktide::bench::RunBenchmark(temporary_directory, tensor_count,
                                 chunktide::Config::FromJson(config));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
