#pragma once

#include "plan/planner_input.h"

namespace chunktide {

// A chain of equal bf16 layers. Each is used once in forward and once in backward, where it
// receives its gradient. A use takes `seconds`. Each layer adds `activation_bytes` of activations.
inline PlannerInput MakeChainInput(int layer_count, int64_t element_count, double seconds,
                                   Bytes activation_bytes = Bytes()) {
  PlannerInput input{.update = {{Precision::kBf16, Precision::kBf16}},
                     .device_capacity = GiB(1000),
                     .host_capacity = GiB(1000)};
  const auto add_event = [&](EventType type, int layer) {
    const bool is_use = type == EventType::kUse;
    input.trace.events.push_back({.type = type,
                                  .item = ItemId(layer),
                                  .size = is_use ? 0 : element_count,
                                  .release_index = input.trace.size(),
                                  .activations = activation_bytes * (layer + 1),
                                  .seconds = is_use ? seconds : 0});
  };
  for (int layer = 0; layer < layer_count; ++layer) {
    input.groups.Add({element_count});
    add_event(EventType::kUse, layer);
  }
  input.trace.backward_begin = layer_count;
  input.trace.timed = true;
  for (int layer = layer_count - 1; layer >= 0; --layer) {
    add_event(EventType::kUse, layer);
    add_event(EventType::kGradient, layer);
  }
  return input;
}

// Makes each layer of `chain` a checkpointed region with an input of `input_bytes`. Recomputing it
// takes as long as its forward, and allocates `retainable_bytes` of activations.
inline PlannerInput AddCheckpointedRegions(PlannerInput chain, Bytes input_bytes,
                                           Bytes retainable_bytes) {
  const Trace original = std::exchange(chain.trace, {.timed = true});
  const auto add_event = [&trace = chain.trace](TraceEvent event, Bytes activations) {
    event.release_index = trace.size();
    event.activations = activations;
    trace.events.push_back(event);
  };
  for (int t = 0; t < original.size(); ++t) {
    TraceEvent event = original.events[t];
    const ItemId input_item(chain.groups.size() + event.item.index());
    if (t == original.backward_begin) chain.trace.backward_begin = chain.trace.size();
    if (t >= original.backward_begin && event.type == EventType::kUse) {
      add_event({.item = input_item}, Bytes());
      add_event({.item = event.item, .seconds = event.seconds, .recompute_seconds = event.seconds},
                retainable_bytes);
    }
    add_event(event, retainable_bytes);
    if (t >= original.backward_begin) continue;
    add_event({.type = EventType::kSave,
               .item = input_item,
               .size = input_bytes.count(),
               .retainable_bytes = retainable_bytes},
              Bytes());
  }
  return chain;
}

}  // namespace chunktide
