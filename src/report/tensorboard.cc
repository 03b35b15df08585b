#include "report/tensorboard.h"

#include <unistd.h>

#include <bit>
#include <chrono>
#include <cmath>
#include <format>
#include <protozero/pbf_writer.hpp>

#include "base/checksum.h"
#include "base/status.h"

namespace chunktide {
namespace {

constexpr const char* kPrefix = "events.out.tfevents.";

// Field numbers, from TensorBoard's event.proto and summary.proto.
constexpr int kWallTime = 1;
constexpr int kStep = 2;
constexpr int kFileVersion = 3;
constexpr int kSummary = 5;
constexpr int kSessionLog = 7;
constexpr int kSummaryValue = 1;
constexpr int kValueTag = 1;
constexpr int kSimpleValue = 2;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;

double GetWallTime() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string ToBytes(std::integral auto value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string AppendChecksum(const std::string& bytes) {
  return bytes + ToBytes(uint32_t{std::rotr(ComputeCrc32c(bytes), 15) + 0xa282ead8});
}

// Encodes an Event message as a TFRecord. `add_fields` writes its payload.
std::string EncodeRecord(int64_t step, auto add_fields) {
  std::string bytes;
  protozero::pbf_writer event(bytes);
  event.add_double(kWallTime, GetWallTime());
  event.add_int64(kStep, step);
  add_fields(event);
  return AppendChecksum(ToBytes(uint64_t{bytes.size()})) + AppendChecksum(bytes);
}

}  // namespace

absl::StatusOr<EventFile> EventFile::Create(const std::filesystem::path& output_directory,
                                            int64_t first_step) {
  CT_RETURN_IF_ERROR(CreateDirectories(output_directory));
  // TensorBoard reads the files in order of name.
  const std::string name = std::format("{}{:.6f}.{}", kPrefix, GetWallTime(), getpid());
  CT_ASSIGN_OR_RETURN(File file, File::Open(output_directory / name, File::kTruncate));
  const auto add_version = [](auto& event) { event.add_string(kFileVersion, "brain.Event:2"); };
  const auto add_start = [](auto& event) {
    protozero::pbf_writer(event, kSessionLog).add_enum(kSessionStatus, kSessionStart);
  };
  CT_RETURN_IF_ERROR(
      file.Append(EncodeRecord(0, add_version) + EncodeRecord(first_step, add_start)));
  return EventFile(std::move(file));
}

bool EventFile::IsEventFile(const std::filesystem::path& path) {
  return path.filename().string().starts_with(kPrefix);
}

absl::Status EventFile::AddScalars(int64_t step,
                                   const std::vector<std::pair<std::string, double>>& scalars) {
  return file_.Append(EncodeRecord(step, [&](protozero::pbf_writer& event) {
    protozero::pbf_writer summary(event, kSummary);
    for (const auto& [name, scalar] : scalars) {
      if (!std::isfinite(scalar)) continue;
      protozero::pbf_writer value(summary, kSummaryValue);
      value.add_string(kValueTag, name);
      value.add_float(kSimpleValue, static_cast<float>(scalar));
    }
  }));
}

}  // namespace chunktide
