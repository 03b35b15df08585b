#pragma once

#include <functional>

#include "base/log.h"
#include "base/mutex.h"
#include "base/status.h"
#include "optim/loss_scaler.h"
#include "runtime/plan_manager.h"
#include "runtime/sharding.h"
#include "runtime/state_accessor.h"
#include "trace/memory_tracer.h"
#include "trace/phase_timer.h"

namespace chunktide {

// The components that a Runtime shares with its ParameterStore. `mutex` guards every member that is
// not const. Every decision is made under it, and jobs never lock it.
struct RuntimeContext {
  // Returns the fatal error, if there has been one.
  absl::Status GetStatus() const {
    return fatal_status.ok() ? chunks.jobs().GetStatus() : fatal_status;
  }
  // With several ranks: makes later calls fail if `status` is an error, and returns it.
  absl::Status RecordFatalError(const absl::Status& status);
  template <typename T>
  absl::StatusOr<T> RecordFatalError(absl::StatusOr<T> result) {
    CT_RETURN_IF_ERROR(RecordFatalError(result.status()));
    return result;
  }
  // Precedes each access by the model. The first with `training` begins a micro-batch.
  absl::Status BeginAccess(bool training) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  // Must precede any access to the tensor's state.
  absl::Status LaunchPendingUpdate(TensorId tensor);
  absl::Status ReadSlice(TensorSlice slice, Part part, float* values);

  Backend& backend;
  const TensorSpecs tensors;
  const Config config;
  const RuntimeOptions options;
  const Sharding sharding;
  Mutex mutex;

  ChunkManager chunks{backend};
  ModelState state{chunks,
                   sharding.layout(),
                   {GetStateDtypes(config), config.offload_optimizer, config.offload_weights}};
  GradientStore gradients{state};
  HybridOptimizer optimizer{state, config, sharding.is_sharded()};
  LossScaler loss_scaler{config.precision, config.loss_scaling};
  StateAccessor accessor{state, gradients};
  MemoryTracer tracer{backend};
  PhaseTimer phase_timer{backend, config.reports.wall_clock || config.reports.flops};
  CheckpointInputStore inputs{chunks, sharding.layout().groups().size()};
  PlanExecutor executor{state, optimizer, inputs};
  PlanManager plan_manager{*this};

  Progress progress ABSL_GUARDED_BY(mutex);         // Its loss scale is stale: see `loss_scaler`.
  int weight_use_count ABSL_GUARDED_BY(mutex) = 0;  // Of all tensors together.
  int64_t miss_count = 0;     // Accesses in this step to a buffer that was not on the device.
  absl::Status fatal_status;  // See RecordFatalError. The job queue stores its own.
  // An observer, called once: before the next micro-batch that begins with no weight in use.
  std::move_only_function<absl::Status()> on_next_micro_batch ABSL_GUARDED_BY(mutex);
};

// Locks the mutex for one call by the model, and excludes that call from the traced compute time.
// A device that cannot record the tracer's events also fails its next job, which reports the error.
class ABSL_SCOPED_LOCKABLE RuntimeCallGuard {
 public:
  explicit RuntimeCallGuard(RuntimeContext& context) ABSL_EXCLUSIVE_LOCK_FUNCTION(context.mutex)
      : context_(context), lock_(context.mutex), start_wait_(context.chunks.jobs().wait_seconds()) {
    LogIfError(context.tracer.Pause(), "pausing the tracer");
  }
  ~RuntimeCallGuard() ABSL_UNLOCK_FUNCTION() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    LogIfError(context_.tracer.Resume(context_.chunks.jobs().wait_seconds() - start_wait_),
               "resuming the tracer");
  }

 private:
  RuntimeContext& context_;
  const MutexLock lock_;
  const double start_wait_;
};

}  // namespace chunktide
