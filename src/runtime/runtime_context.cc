#include "runtime/runtime_context.h"

namespace chunktide {

absl::Status RuntimeContext::RecordFatalError(const absl::Status& status) {
  if (status.ok()) return status;
  const std::string cause(status.message());
  if (fatal_status.ok()) {
    fatal_status = GetErrorKind(status) == ErrorKind::kFatal
                       ? status
                       : MakeError(ErrorKind::kFatal, "the engine is no longer usable: " + cause);
  }
  // The call that exceeded a budget still throws OutOfBudget.
  return IsOutOfBudget(status) ? status : MakeError(ErrorKind::kFatal, cause);
}

absl::Status RuntimeContext::BeginAccess(bool training) {
  CT_RETURN_IF_ERROR(chunks.jobs().GetStatus());
  if (!training || tracer.recording()) return absl::OkStatus();
  CT_RETURN_IF_ERROR(fatal_status);
  if (weight_use_count == 0 && on_next_micro_batch) {
    CT_RETURN_IF_ERROR(std::exchange(on_next_micro_batch, nullptr)());
  }
  tracer.BeginTrace(plan_manager.NeedsTiming());
  executor.BeginMicroBatch();
  phase_timer.EnterPhase(PhaseTimer::kForward);
  return tracer.Pause();
}

absl::Status RuntimeContext::LaunchPendingUpdate(TensorId tensor) {
  CT_RETURN_IF_ERROR(chunks.jobs().GetStatus());
  return optimizer.LaunchPendingUpdate(sharding.GetChunkGroup(tensor), executor.now());
}

absl::Status RuntimeContext::ReadSlice(TensorSlice slice, Part part, float* values) {
  CT_RETURN_IF_ERROR(LaunchPendingUpdate(slice.tensor));
  return accessor.Read(slice, part, loss_scaler.scale(), values);
}

}  // namespace chunktide
