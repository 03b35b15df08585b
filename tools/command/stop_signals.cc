#include "command/stop_signals.h"

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>

namespace chunktide::command {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// In order of precedence. Schedulers announce a time limit with SIGUSR1, SIGUSR2 or SIGXCPU.
// SIGPIPE is last, since it follows when another of these ends the reader of a pipeline.
constexpr std::array kStopSignals = {SIGTERM, SIGINT,  SIGHUP,  SIGQUIT, SIGUSR1,
                                     SIGUSR2, SIGXCPU, SIGALRM, SIGPIPE};
// Wrappers such as `timeout` deliver one interrupt twice, to the process and to its group.
constexpr Clock::duration kMinRepeatInterval = 500ms;

// By signal number. The clock's epoch if it has not been received.
std::array<std::atomic<Clock::time_point>, NSIG> first_receipt_times;

void HandleStopSignal(int signal) {
  const Clock::time_point now = Clock::now();
  Clock::time_point first_time;
  if (first_receipt_times[signal].compare_exchange_strong(first_time, now)) return;
  // Only the keyboard's signals end the process when repeated. Schedulers may repeat the others.
  if ((signal == SIGINT || signal == SIGQUIT) && now - first_time > kMinRepeatInterval) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

}  // namespace

void InstallStopSignalHandlers() {
  for (const int signal : kStopSignals) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    // Under nohup, training continues after a hangup.
    if (signal == SIGHUP && action.sa_handler == SIG_IGN) continue;
    action = {};
    action.sa_handler = HandleStopSignal;
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

std::vector<double> GetStopSignalFlags() {
  std::vector<double> flags;
  flags.reserve(kStopSignals.size());
  for (const int signal : kStopSignals) {
    flags.push_back(first_receipt_times[signal].load() == Clock::time_point() ? 0 : 1);
  }
  return flags;
}

int SelectStopSignal(const std::vector<double>& flags) {
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    if (flags[i] > 0) return kStopSignals[i];
  }
  return 0;
}

}  // namespace chunktide::command
