#include "chunk/policies.h"

#include <map>
#include <random>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "base/mutex.h"
#include "base/status.h"
#include "chunktide/error.h"

namespace chunktide {
namespace {

using Candidate = EvictionPolicy::Candidate;
using Factory = std::function<std::unique_ptr<EvictionPolicy>()>;

// Evicts the lowest priority, and among equals the least recently used.
class PriorityPolicy final : public EvictionPolicy {
 public:
  using PriorityFunction = int64_t (*)(const Candidate&);

  explicit PriorityPolicy(PriorityFunction priority) : priority_(priority) {}
  void Add(const Candidate& c) override { ids_[{priority_(c), c.last_use}] = c.id; }
  void Remove(const Candidate& c) override { ids_.erase({priority_(c), c.last_use}); }
  int64_t Victim() override { return ids_.begin()->second; }

 private:
  const PriorityFunction priority_;
  absl::btree_map<std::pair<int64_t, int64_t>, int64_t> ids_;
};

Factory MakePriorityFactory(PriorityPolicy::PriorityFunction priority) {
  return [priority] { return std::make_unique<PriorityPolicy>(priority); };
}

// Its seed is fixed, so that it too can be simulated.
class RandomPolicy final : public EvictionPolicy {
 public:
  void Add(const Candidate& c) override {
    indices_[c.id] = ids_.size();
    ids_.push_back(c.id);
  }
  void Remove(const Candidate& c) override {
    const size_t index = indices_[c.id];
    indices_[ids_[index] = ids_.back()] = index;
    ids_.pop_back();
  }
  int64_t Victim() override { return ids_[random_() % ids_.size()]; }

 private:
  std::vector<int64_t> ids_;
  absl::flat_hash_map<int64_t, size_t> indices_;
  std::mt19937_64 random_{1};
};

struct Registry {
  static Registry& GetInstance() {
    static auto* registry = new Registry;
    return *registry;
  }

  Mutex mutex;
  std::map<std::string, Factory> factories ABSL_GUARDED_BY(mutex) = {
      {"belady", MakePriorityFactory([](const Candidate& c) { return -c.next_use; })},
      {"fifo", MakePriorityFactory([](const Candidate& c) { return c.arrived; })},
      {"lfu", MakePriorityFactory([](const Candidate& c) { return c.uses; })},
      {"lru", MakePriorityFactory([](const Candidate& c) { return c.last_use; })},
      {"mru", MakePriorityFactory([](const Candidate& c) { return -c.last_use; })},
      {"random", [] { return std::make_unique<RandomPolicy>(); }},
  };
};

}  // namespace

void RegisterEvictionPolicy(const std::string& name, Factory factory) {
  Registry& registry = Registry::GetInstance();
  const MutexLock lock(registry.mutex);
  if (name.empty() || name == kPlannerPolicy ||
      !registry.factories.emplace(name, std::move(factory)).second) {
    throw Error("there is already an eviction policy named \"" + name + "\"");
  }
}

std::vector<std::string> EvictionPolicies() {
  std::vector<std::string> names = {kPlannerPolicy};
  Registry& registry = Registry::GetInstance();
  const MutexLock lock(registry.mutex);
  for (const auto& [name, factory] : registry.factories) names.push_back(name);
  return names;
}

absl::StatusOr<std::unique_ptr<EvictionPolicy>> MakeEvictionPolicy(const std::string& name) {
  if (name.empty() || name == kPlannerPolicy) return nullptr;
  Factory factory;
  {
    Registry& registry = Registry::GetInstance();
    const MutexLock lock(registry.mutex);
    if (registry.factories.contains(name)) factory = registry.factories.at(name);
  }
  if (factory) return factory();
  return MakeInputError("there is no eviction policy \"", absl::Utf8SafeCEscape(name),
                        "\". There are ", absl::StrJoin(EvictionPolicies(), ", "));
}

}  // namespace chunktide
