#include "runtime/runtime.h"

#include <cmath>
#include <format>

namespace chunktide {
namespace {

using CallType = RecordedCall::Type;

int64_t ToCallId(TensorId tensor) { return static_cast<int64_t>(tensor.index()); }

}  // namespace

Runtime::Runtime(Backend& backend, const TensorSpecs& tensors, const Config& config,
                 const RuntimeOptions& options, const RankInfo& rank_info, StoreFactory make_store)
    : context_{backend, tensors, config, options, Sharding(tensors, config, rank_info)},
      store_(make_store(context_)),
      write_use_counts_(tensors.size()) {}

// Jobs write to the gradient store, which is destroyed before the job queue.
Runtime::~Runtime() { LogIfError(context_.chunks.jobs().Drain(), "draining the job queue"); }

absl::Status Runtime::Prepare() {
  const MutexLock lock(context_.mutex);
  CT_RETURN_IF_ERROR(context_.plan_manager.Prepare());
  CT_RETURN_IF_ERROR(context_.gradients.AllocateScratch());
  return context_.optimizer.AllocateScratch();
}

absl::StatusOr<std::byte*> Runtime::AcquireWeight(TensorId tensor, Access access, bool training) {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(context_.BeginAccess(training));
  CT_ASSIGN_OR_RETURN(std::byte * data, store_->AcquireWeight(tensor, access, training));
  ++context_.weight_use_count;
  write_use_counts_[tensor] += access == Access::kWrite ? 1 : 0;
  context_.tracer.RecordCall(CallType::kAcquire, ToCallId(tensor), training ? 1 : 0);
  return data;
}

void Runtime::ReleaseWeight(TensorId tensor, Access access) {
  const RuntimeCallGuard guard(context_);
  const bool ends_write = access == Access::kWrite && --write_use_counts_[tensor] == 0;
  store_->ReleaseWeight(tensor, ends_write);
  --context_.weight_use_count;
  context_.tracer.RecordCall(CallType::kRelease, ToCallId(tensor));
}

absl::Status Runtime::ReadRows(TensorId tensor, const RowSelection& rows, std::byte* values,
                               bool training) {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(context_.BeginAccess(training));
  CT_RETURN_IF_ERROR(context_.LaunchPendingUpdate(tensor));
  return context_.state.ReadRows(tensor, rows, values);
}

bool Runtime::IsVarianceFrozen() const {
  return GetOptimizer(config().rule).compresses_momentum &&
         context_.progress.updates >= config().freeze_step;
}

absl::StatusOr<double> Runtime::BeginBackward() {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(context_.BeginAccess(/*training=*/true));
  // Chunk groups that this forward did not use still contain the previous step's gradients.
  CT_RETURN_IF_ERROR(context_.optimizer.LaunchPendingUpdates(context_.executor.now()));
  const int accumulation_steps = config().gradient_accumulation_steps;
  CT_RETURN_IF_ERROR(
      store_->BeginBackward(micro_batch_count_ + 1 >= accumulation_steps, IsVarianceFrozen()));
  context_.tracer.BeginBackward();
  context_.executor.BeginBackward();
  context_.phase_timer.EnterPhase(PhaseTimer::kBackward);
  in_backward_ = true;
  context_.tracer.RecordCall(CallType::kBackward);
  return context_.loss_scaler.scale() / accumulation_steps / sharding().rank_info().world_size;
}

absl::Status Runtime::CheckInBackward() const {
  if (in_backward_) return context_.GetStatus();
  return MakeError(ErrorKind::kRecoverable,
                   "a managed weight received a gradient outside the engine, so it lacks the loss "
                   "scale and the division by gradient_accumulation_steps. Call "
                   "Engine::Backward instead of the loss's backward");
}

absl::Status Runtime::AddGradientRows(TensorId tensor, const RowSelection& rows,
                                      const std::byte* values) {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(CheckInBackward());
  return context_.gradients.AddRows(tensor, rows, values);
}

absl::Status Runtime::AddGradient(TensorId tensor, Allocation gradient) {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(CheckInBackward());
  CT_RETURN_IF_ERROR(store_->AddGradient(tensor, std::move(gradient)));
  context_.tracer.RecordCall(CallType::kGradient, ToCallId(tensor));
  return absl::OkStatus();
}

absl::Status Runtime::EndBackward() {
  const RuntimeCallGuard guard(context_);
  in_backward_ = false;
  CT_RETURN_IF_ERROR(store_->FinalizeBackward());
  ++micro_batch_count_;
  CT_ASSIGN_OR_RETURN(Trace trace, context_.tracer.EndTrace());
  context_.executor.EndMicroBatch();
  context_.phase_timer.EnterPhase(PhaseTimer::kIdle);
  CT_RETURN_IF_ERROR(store_->EscalateError(context_.plan_manager.UpdatePlan(std::move(trace))));
  context_.tracer.RecordCall(CallType::kEndBackward);
  return context_.GetStatus();
}

void Runtime::DiscardGradients() {
  const RuntimeCallGuard guard(context_);
  in_backward_ = false;
  micro_batch_count_ = 0;
  store_->DiscardGradients();
  activations_.ResetRecompute();
  context_.tracer.DiscardTrace();
  context_.executor.EndMicroBatch();
  context_.phase_timer.EnterPhase(PhaseTimer::kIdle);
  context_.tracer.RecordCall(CallType::kDiscard);
}

absl::StatusOr<double> Runtime::ComputeGradientNorm() {
  const MutexLock lock(context_.mutex);
  CT_ASSIGN_OR_RETURN(const double squared_norm, store_->ComputeSquaredNorm());
  return std::sqrt(squared_norm) / context_.loss_scaler.scale();
}

absl::Status Runtime::CheckIdle(const char* call_name, bool between_steps) {
  const MutexLock lock(context_.mutex);
  return CheckIdleLocked(call_name, between_steps);
}

absl::Status Runtime::CheckIdleLocked(const char* call_name, bool between_steps) const {
  CT_RETURN_IF_ERROR(context_.GetStatus());
  if (context_.weight_use_count > 0) {
    return MakeError(ErrorKind::kRecoverable,
                     std::format("{} was called while weights are in use, and would leave them "
                                 "stale. End the scope that acquired them first",
                                 call_name));
  }
  if (!in_backward_ && (!between_steps || micro_batch_count_ == 0)) return absl::OkStatus();
  return MakeError(ErrorKind::kRecoverable,
                   std::format("{} was called in the middle of a step, and would lose the "
                               "accumulated gradients. Call it after the Engine::Step that updates",
                               call_name));
}

absl::StatusOr<StepReport> Runtime::Step(GetHyperparameters get_group) {
  const RuntimeCallGuard guard(context_);
  CT_RETURN_IF_ERROR(context_.GetStatus());
  if (micro_batch_count_ == 0 || in_backward_) {
    return MakeError(
        ErrorKind::kRecoverable,
        "Engine::Step has no gradients: no Engine::Backward has finished since the last update");
  }
  CT_RETURN_IF_ERROR(CheckIdleLocked("Engine::Step", /*between_steps=*/false));
  context_.phase_timer.EnterPhase(PhaseTimer::kStep);
  CT_ASSIGN_OR_RETURN(const double squared_norm, store_->BeginStep());

  const double loss_scale = context_.loss_scaler.scale();
  const PerTier<Bytes> traffic = context_.chunks.mover().ResetTraffic();
  StepReport report{.boundary = true,
                    .skipped = !std::isfinite(squared_norm),
                    .step = ++context_.progress.steps,
                    .grad_norm = std::sqrt(squared_norm) / loss_scale,
                    .loss_scale = loss_scale,
                    .bytes_to_device = traffic[Tier::kDevice].count(),
                    .bytes_to_host = traffic[Tier::kHost].count()};
  context_.plan_manager.set_micro_batch_count(std::exchange(micro_batch_count_, 0));
  context_.tracer.DiscardTrace();
  if (report.skipped) {
    store_->DiscardGradients();
  } else {
    const double scale =
        ComputeClipFactor(report.grad_norm, config().gradient_clipping) / loss_scale;
    const StepSettings settings{config().rule, scale, config().gradient_clamp, IsVarianceFrozen()};
    CT_RETURN_IF_ERROR(store_->ScheduleUpdates(get_group, settings));
    ++context_.progress.updates;
  }
  context_.executor.BeginUpdates();
  FillStepReport(report);
  context_.tracer.RecordCall(CallType::kStep, 0, report.skipped ? 1 : 0);
  CT_RETURN_IF_ERROR(context_.loss_scaler.Update(report.skipped));
  return report;
}

void Runtime::FillStepReport(StepReport& report) {
  report.device_peak_bytes = context_.chunks.budget(Tier::kDevice).ResetPeak().count();
  report.host_peak_bytes = context_.chunks.budget(Tier::kHost).ResetPeak().count();
  report.bytes_to_ranks = store_->TakeSentBytes().count();
  report.misses = std::exchange(context_.miss_count, 0);
  const double wait_seconds = context_.chunks.jobs().wait_seconds();
  report.stall_seconds = wait_seconds - std::exchange(wait_seconds_, wait_seconds);
  const auto seconds = context_.phase_timer.TakeSeconds();
  report.forward_seconds = seconds[PhaseTimer::kForward];
  report.backward_seconds = seconds[PhaseTimer::kBackward];
  report.step_seconds = seconds[PhaseTimer::kStep];
}

absl::Status Runtime::Synchronize() {
  const RuntimeCallGuard guard(context_);
  ChunkManager& chunks = context_.chunks;
  CT_RETURN_IF_ERROR(context_.optimizer.LaunchPendingUpdates(context_.executor.now()));
  CT_RETURN_IF_ERROR(store_->FlushCollectives());
  CT_RETURN_IF_ERROR(chunks.jobs().Drain());
  chunks.allocator().ProcessDeferredFrees();
  return chunks.jobs().RunInline({},
                                 [&] { return chunks.backend().Synchronize(Stream::kCompute); });
}

absl::Status Runtime::EnsureFreeBytes(Bytes requested_bytes) {
  const RuntimeCallGuard guard(context_);
  return context_.chunks.allocator().EnsureFreeBytes(requested_bytes);
}

absl::Status Runtime::AllocateInHeap(absl::FunctionRef<absl::Status(HeapClient&)> allocate) {
  const RuntimeCallGuard guard(context_);
  return allocate(context_.chunks.allocator());
}

}  // namespace chunktide
