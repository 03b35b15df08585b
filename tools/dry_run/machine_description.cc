#include "dry_run/machine_description.h"

#include <ATen/ATen.h>

#include <format>

#include "base/file.h"
#include "base/throw.h"
#include "config/config_reader.h"
#include "engine/device_context.h"
#include "engine/weight_layout.h"
#include "runtime/machine_probe.h"

namespace chunktide::dry_run {
namespace {

// An H100 with PCIe 5 and 16 Xeon cores. docs/sizing.md gives the source of each value.
constexpr const char* kH100 = R"({
  "device_size": "79GiB", "host_size": "125GiB", "flops": 6.5e14,
  "up": 39e9, "down": 41e9, "duplex": 46e9, "cpu_update": 86e9, "host_memory": 100e9,
  "device_update": 2990e9, "cpu_split": 80e9, "network": 350e9
})";

// Doubles the matrix size until one multiplication takes long enough to time.
double MeasureFlops(Backend& backend, const at::TensorOptions& options) {
  double max_flops = 0;
  for (int64_t size = 512; size <= 8192; size *= 2) {
    const at::Tensor matrix = at::randn({size, size}, options);
    const double flops = 2 * std::pow(size, 3);
    for (int attempt = 0; attempt < 3; ++attempt) {
      const auto begin = OrThrow(backend.RecordEvent());
      at::linear(matrix, matrix);
      max_flops = std::max(max_flops, flops / OrThrow(backend.GetElapsedSeconds(
                                                  *begin, *OrThrow(backend.RecordEvent()))));
    }
    if (flops / max_flops > 0.02) break;
  }
  return max_flops;
}

// The dry run evaluates an explicit budget as given, even if it exceeds the machine's memory.
void ApplyBudgets(const Config& config, int ranks_per_host, MachineDescription& machine) {
  const auto apply = [&](const char* key, Bytes budget, Bytes usable_bytes, Bytes& capacity) {
    if (usable_bytes <= capacity) return;
    machine.warnings.push_back(
        std::format("{} is {}, but this machine has only {} per rank. The plan assumes that the "
                    "full budget is available",
                    key, ToString(budget), ToString(capacity)));
    capacity = usable_bytes;
  };
  if (config.device_budget) {
    const Bytes budget(*config.device_budget);
    apply("device_budget", budget, machine.gpu ? GetUsableGpuBytes(budget) : budget,
          machine.device_capacity);
  }
  if (config.host_budget) {
    const Bytes budget(*config.host_budget);
    apply("host_budget", budget, budget / ranks_per_host, machine.host_capacity);
  }
}

MachineDescription MeasureLocalMachine(const Config& config) {
  const std::unique_ptr<DeviceContext> device_context = MakeDeviceContext(config, {}, nullptr);
  Backend& backend = device_context->backend();
  ChunkManager chunks(backend);
  const int world_size = config.distribution.ranks.value_or(1);
  MachineDescription machine{
      OrThrow(MeasureMachine(chunks, GetStateDtypes(config), GiB(2))),
      MeasureFlops(
          backend,
          at::TensorOptions(ToScalarType(config.precision)).device(device_context->device())),
      device_context->device().is_cuda(), backend.budget(Tier::kDevice).capacity(),
      backend.budget(Tier::kHost).capacity() / world_size};
  ApplyBudgets(config, world_size, machine);
  return machine;
}

MachineDescription ParseMachineFile(const std::string& name, const std::string& text,
                                    const Config& config) {
  absl::StatusOr<ConfigReader> reader = ConfigReader::Parse(text, {}, {});
  if (!reader.ok()) throw Error(name + ": " + std::string(reader.status().message()));
  const auto require = [&](const char* key, auto value) {
    if (!value) reader->AddError(key, "is missing");
    return value.value_or(typename decltype(value)::value_type());
  };
  constexpr ConfigReader::Range kRateRange{1e3, 1e18};
  MachineDescription machine{.flops = require("flops", reader->ReadNumber("flops", kRateRange)),
                             .gpu = reader->ReadBool("gpu").value_or(true)};
  for (const auto& [key, field] : kBandwidthFields) {
    const std::optional<double> value = reader->ReadNumber(key, kRateRange);
    const bool is_optional =
        field == &MachineBandwidths::cpu_master_phase ||
        (field == &MachineBandwidths::network && config.distribution.ranks.value_or(1) == 1);
    machine.bandwidths.*field =
        is_optional ? value.value_or(machine.bandwidths.*field) : require(key, value);
  }
  const Bytes device = require("device_size", reader->ReadSize("device_size"));
  const Bytes host = require("host_size", reader->ReadSize("host_size"));
  reader->WarnAboutUnknownKeys();
  if (!reader->warnings().empty()) throw Error(name + ": " + reader->warnings().front());
  if (!reader->status().ok()) {
    throw Error(name + ": " + std::string(reader->status().message()));
  }

  const Bytes free_bytes =
      std::max(device - (machine.gpu ? kCudaContextReserve : Bytes()), Bytes());
  const Bytes budget = std::min(
      free_bytes, GetRequestedBudget(config.device_budget, config.placement.device_share, device)
                      .value_or(free_bytes));
  machine.device_capacity = machine.gpu ? GetUsableGpuBytes(budget) : budget;
  machine.host_capacity = ComputeHostBudget(config, host, host);
  ApplyBudgets(config, /*ranks_per_host=*/1, machine);
  return machine;
}

}  // namespace

MachineDescription FindMachine(const std::string& name, const Config& config) {
  if (name == "this") return MeasureLocalMachine(config);
  if (name == "h100") return ParseMachineFile(name, kH100, config);
  if (!std::filesystem::exists(name)) {
    throw Error("--machine is " + name + ", expected this, h100 or an existing file");
  }
  return ParseMachineFile(name, OrThrow(ReadFile(name, ConfigReader::kMaxSize)), config);
}

}  // namespace chunktide::dry_run
