#include <algorithm>
#include <array>

#include "config/sections.h"

namespace chunktide {
namespace {

constexpr std::array kPatrickStarKeys = {"client", "default_chunk_size", "release_after_init",
                                         "use_cpu_embedding", "use_fake_dist"};
// The sections that both formats have. All others are specific to DeepSpeed.
constexpr std::array kSharedKeys = {"fp16", "gradient_clipping", "optimizer"};
constexpr const char* kDifferences =
    "PatrickStar's format always computes in fp16, clips each gradient element and adds Adam's "
    "weight decay to the gradient. Set chunktide.format to \"deepspeed\" or \"patrickstar\"";

void CheckFormatIsUnambiguous(ConfigReader& reader) {
  // One example key from the file for each format. Overrides and defaults are excluded.
  std::string patrickstar_key;
  std::string conflicting_key;
  std::string shared_key;
  int patrickstar_count = 0;
  for (const auto& [key, entry] : reader.entries()) {
    const std::string section = key.substr(0, key.find('.'));
    if (!entry.in_file || section == "chunktide") continue;
    if (std::ranges::contains(kPatrickStarKeys, section)) {
      ++patrickstar_count;
      patrickstar_key = section;
    } else if (key == "optimizer.params.use_hybrid_adam") {
      ++patrickstar_count;
    } else if (std::ranges::contains(kSharedKeys, section)) {
      shared_key = section;
    } else if (conflicting_key != "zero_optimization") {
      conflicting_key = section;
    }
  }
  if (patrickstar_key.empty()) return;
  if (patrickstar_count == 1) {
    if (conflicting_key.empty() && !reader.HasValue("fp16")) conflicting_key = shared_key;
  } else if (reader.IsEnabled("fp16") && conflicting_key != "zero_optimization") {
    conflicting_key.clear();
  }
  if (!conflicting_key.empty()) {
    reader.SetStatus(patrickstar_key, KeyStatus::kRejected, /*force=*/true);
    reader.AddError(patrickstar_key, "is a PatrickStar key, but ", conflicting_key,
                    " suggests a DeepSpeed file. ", kDifferences);
  } else if (patrickstar_count == 1) {
    reader.AddWarning(patrickstar_key, "makes this a PatrickStar file. ", kDifferences);
  }
}

}  // namespace

bool DetectPatrickStar(ConfigReader& reader, const Config::Values& defaults) {
  const auto format = reader.ReadChoice("chunktide.format", {"deepspeed", "patrickstar"});
  if (format) return *format == 1;
  // PatrickStar's entry point selects its format by passing a default for one of these keys.
  const auto has_default = [&](const char* key) { return defaults.contains(key); };
  if (std::ranges::none_of(kPatrickStarKeys, has_default)) CheckFormatIsUnambiguous(reader);
  return std::ranges::any_of(kPatrickStarKeys, [&](const char* key) { return reader.HasKey(key); });
}

}  // namespace chunktide
