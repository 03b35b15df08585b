#include <algorithm>
#include <format>

#include "base/bytes.h"
#include "chunktide/report.h"

namespace chunktide {

std::string PlanReport::ToString() const {
  if (version == 0) return "No plan yet: it is built after the first Engine::Backward.\n";
  const int64_t total = resident + parked + streamed + cpu + frozen;
  const auto to_percent = [&](int64_t count) {
    return 100.0 * static_cast<double>(count) / static_cast<double>(std::max<int64_t>(total, 1));
  };
  const auto format_size = [](int64_t bytes) { return chunktide::ToString(Bytes(bytes)); };
  std::string text =
      std::format("Plan for {} parameters in {} chunks of {} ({:.1f}% padding), on {}\n", total,
                  chunks, chunk_size, 100 * padding, device);
  if (ranks > 1) text += std::format("  for one of {} ranks, at stage {}\n", ranks, stage);
  const auto add_row = [&](const char* name, int64_t count, const char* description) {
    text += std::format("  {:<9} {:5.1f}%  {}\n", name, to_percent(count), description);
  };
  add_row("resident", resident, "no offload: all state on the device");
  add_row("parked", parked, "gradient offload: gradients on the host");
  add_row("streamed", streamed, "optimizer offload: state on the host, updated on the device");
  add_row("cpu", cpu, "CPU update: optimizer state on the host, updated there");
  if (split > 0) add_row("  split", split, "two-phase CPU update: moments stored during backward");
  if (frozen > 0) add_row("frozen", frozen, "weights only");
  text += std::format(
      "  {:.1f}% of the weights, and {} of checkpoint inputs, are evicted between uses\n",
      to_percent(cached), format_size(offloaded_input_bytes));
  if (regions > 0) {
    text += std::format("  {} of {} regions keep their activations, and the rest are recomputed\n",
                        kept_regions, regions);
  }
  text +=
      std::format("  device {} of {} (activations {}), host {} of {}", format_size(device_bytes),
                  format_size(device_budget), format_size(activation_bytes),
                  format_size(host_bytes), format_size(host_budget));
  text += predicted_step_seconds > 0
              ? std::format(", predicted step {:.3f} s\n", predicted_step_seconds)
              : "\n";
  if (pageable) {
    text += "  Host memory could not be pinned, so copies are slower. Check `ulimit -l`.\n";
  }
  return text;
}

}  // namespace chunktide
