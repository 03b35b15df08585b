#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace chunktide {

// Replaces the planner in choosing which weights and checkpoint inputs to evict when the device is
// full. The same policy runs in an engine and in Simulate. It cannot change a result.
//
// Times are counted in trace events. Calls are serialized, and must not throw or call the engine.
class EvictionPolicy {
 public:
  // A chunk group that is on the device.
  struct Candidate {
    int64_t id = 0;
    int64_t bytes = 0;
    int64_t arrived = 0;   // The time of its latest fetch to the device.
    int64_t last_use = 0;  // Unique among the candidates.
    int64_t next_use = 0;  // Assuming that execution follows the trace.
    int64_t uses = 0;      // The use count since `arrived`.
  };

  virtual ~EvictionPolicy() = default;

  // Called after each use.
  virtual void Add(const Candidate& candidate) = 0;
  // Called before the next Add, or on eviction. `candidate` has the values passed to Add.
  virtual void Remove(const Candidate& candidate) = 0;
  // Returns the id of the candidate to evict. There is at least one. If it is in use, the engine
  // removes it temporarily and calls Victim again.
  virtual int64_t Victim() = 0;
};

// Makes a name usable in Config::eviction_policy and SimulationOptions. Throws on a duplicate.
void RegisterEvictionPolicy(const std::string& name,
                            std::function<std::unique_ptr<EvictionPolicy>()> factory);

// Returns "ours", which is the planner, and then the registered names.
std::vector<std::string> EvictionPolicies();

}  // namespace chunktide
