#include "config/sections.h"

namespace chunktide {
namespace {

void ReadFlops(ConfigReader& reader, Reports& reports) {
  Reports::Flops flops;
  SetIfPresent(flops.step, reader.ReadInteger("flops_profiler.profile_step", 0));
  SetIfPresent(flops.depth, reader.ReadInteger("flops_profiler.module_depth", -1));
  SetIfPresent(flops.top, reader.ReadInteger("flops_profiler.top_modules", 0));
  SetIfPresent(flops.detailed, reader.ReadBool("flops_profiler.detailed"));
  SetIfPresent(flops.file, reader.ReadString("flops_profiler.output_file"));
  // The FLOPs of recomputation are measured, so this factor is not needed.
  reader.SetStatus("flops_profiler.recompute_fwd_factor", KeyStatus::kPlanned);
  if (reader.ReadBool("flops_profiler.enabled") == true) reports.flops = flops;
}

}  // namespace

void ReadReports(ConfigReader& reader, Reports& reports) {
  SetIfPresent(reports.wall_clock, reader.ReadBool("wall_clock_breakdown"));
  SetIfPresent(reports.recomputation, reader.ReadBool("activation_checkpointing.profile"));
  ReadFlops(reader, reports);

  SetIfPresent(reports.collectives, reader.ReadBool("comms_logger.enabled"));
  reports.each_collective = reader.ReadBool("comms_logger.verbose") == true && reports.collectives;
  // All collective types are always profiled.
  for (const char* key : {"comms_logger.prof_all", "comms_logger.prof_ops", "comms_logger.debug"}) {
    reader.SetStatus(key, KeyStatus::kPlanned);
  }

  const std::filesystem::path directory = reader.ReadString("tensorboard.output_path").value_or("");
  const std::string job_name =
      reader.ReadString("tensorboard.job_name").value_or("DeepSpeedJobName");
  if (reader.ReadBool("tensorboard.enabled") == true) {
    reports.tensorboard = (directory.empty() ? "runs" : directory) / job_name;
  }

  SetIfPresent(reports.profile, reader.ReadString("chunktide.profile"));
  SetIfPresent(reports.profile_steps, reader.ReadInteger("chunktide.profile_steps", 1, 1000));
}

}  // namespace chunktide
