#include "runtime/plan_cursor.h"

#include <algorithm>

namespace chunktide {

PlanCursor::PlanCursor(const Trace& trace, const Plan& plan, int64_t deadline_base)
    : trace_(trace), plan_(plan), deadline_base_(deadline_base) {
  for (int index = 0; index < trace.size(); ++index) {
    const TraceEvent& event = trace.events[index];
    auto& by_item = occurrences_[static_cast<size_t>(event.type)];
    if (event.item.index() >= by_item.size()) by_item.resize(event.item.index() + 1);
    by_item[event.item].push_back(index);
  }
}

std::optional<int> PlanCursor::MatchEvent(EventType type, ItemId item) {
  const int begin = in_backward_ ? trace_.backward_begin : 0;
  const int end = in_backward_ ? trace_.size() : trace_.backward_begin;
  if (next_index_ >= begin && next_index_ < end && trace_.events[next_index_].type == type &&
      trace_.events[next_index_].item == item) {
    return next_index_++;
  }

  on_trace_ = false;
  const auto& by_item = occurrences_[static_cast<size_t>(type)];
  if (item.index() >= by_item.size()) return std::nullopt;
  for (const int search_begin : {std::max(next_index_, begin), begin}) {
    const auto match = std::ranges::lower_bound(by_item[item], search_begin);
    if (match == by_item[item].end() || *match >= end) continue;
    if (*match < next_index_) RewindTo(*match);
    next_index_ = *match + 1;
    return *match;
  }
  return std::nullopt;
}

void PlanCursor::RewindTo(int index) {
  deadline_base_ += trace_.size();
  next_index_ = index;
  next_prefetch_ = std::ranges::lower_bound(plan_.prefetches, index, {}, &Plan::Prefetch::start) -
                   plan_.prefetches.begin();
}

void PlanCursor::DrainPrefetches(absl::FunctionRef<bool(const Plan::Prefetch&)> try_prefetch) {
  for (; next_prefetch_ < plan_.prefetches.size(); ++next_prefetch_) {
    const Plan::Prefetch& prefetch = plan_.prefetches[next_prefetch_];
    if (prefetch.start > event_index() || !try_prefetch(prefetch)) return;
  }
}

void PlanCursor::Rewind() {
  if (next_index_ > 0) RewindTo(0);
  in_backward_ = false;
  on_trace_ = true;
}

}  // namespace chunktide
