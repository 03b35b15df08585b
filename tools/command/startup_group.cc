#include "command/startup_group.h"

#include "base/throw.h"

namespace chunktide::command {

std::string StartupGroup::RunOnRankZero(absl::FunctionRef<std::string()> function) {
  if (collectives_ == nullptr) return function();
  struct {
    int64_t size = 0;
    int64_t failed = 0;
  } header;
  std::string text;
  if (collectives_->rank_info().rank == 0) {
    try {
      text = function();
    } catch (const std::exception& error) {
      text = error.what();
      header.failed = 1;
    }
    header.size = std::ssize(text);
  }
  OrThrow(collectives_->Broadcast(&header, Bytes(sizeof header)));
  text.resize(header.size);
  OrThrow(collectives_->Broadcast(text.data(), Bytes(header.size)));
  if (header.failed != 0) throw Error(text);
  return text;
}

}  // namespace chunktide::command
