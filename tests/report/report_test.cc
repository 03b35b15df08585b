#include "base/json.h"
#include "base/throw.h"
#include "report/flops_table.h"
#include "simulation/replay.h"
#include "support/recorded_traces.h"
#include "support/status.h"

namespace chunktide {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

TEST(Report, EscapesTensorNamesAndWritesReplayableTrace) {
  RecordedTrace trace = MakeRandomTrace(ModelFamily::kDense, 3);
  for (TensorSpec& tensor : trace.tensors) tensor.name += "</title><script>\"&'\n\xff";
  const ReplayResult result =
      OrThrow(ReplayTrace(trace, {"lru", MiB(200).count()}, /*record_profile=*/true));
  const Profile profile = result.profile.value_or(Profile());

  const std::string page = RenderReportPage(profile);
  EXPECT_THAT(page, HasSubstr("&lt;/title&gt;&lt;script&gt;&quot;&amp;&#39;\\n"));
  EXPECT_THAT(page, Not(HasSubstr("<script")));
  EXPECT_THAT(page, Not(HasSubstr("\xff")));
  EXPECT_THAT(page, HasSubstr("Simulated"));
  EXPECT_NEAR(profile.GetLastStep().seconds(), result.last_step.step_seconds, 1e-6);
  EXPECT_NEAR(profile.GetLastStep().stall_seconds, result.last_step.stall_seconds, 1e-6);

  const RecordedTrace parsed =
      OrThrow(RecordedTrace::Parse(OrThrow(ParseJsonObject(FormatTraceJson(profile)))));
  EXPECT_EQ(OrThrow(ReplayTrace(parsed)).last_step.bytes_to_device,
            result.last_step.bytes_to_device);
}

TEST(Report, DiagnosisNamesTheSlowestResource) {
  const auto find_bottleneck = [](double MachineBandwidths::* bandwidth,
                                  const SimulationOptions& options) {
    RecordedTrace trace = MakeRandomTrace(ModelFamily::kDense, 3);
    trace.machine = {1e13, 1e13, 2e13, 1e14, 1e15, 1e15, 1e13};
    trace.machine.*bandwidth = 1e8;
    return DiagnoseProfile(OrThrow(ReplayTrace(trace, options, /*record_profile=*/true))
                               .profile.value_or(Profile()))
        .bottleneck;
  };
  const SimulationOptions small_budget{"lru", MiB(200).count()};
  EXPECT_EQ(find_bottleneck(&MachineBandwidths::h2d, {}), "the model's compute");
  EXPECT_EQ(find_bottleneck(&MachineBandwidths::h2d, small_budget), "host-to-device copies");
  EXPECT_EQ(find_bottleneck(&MachineBandwidths::cpu_update, small_budget), "CPU updates");
  EXPECT_EQ(find_bottleneck(&MachineBandwidths::network, {.ranks = 4, .stage = 3}), "the network");
}

TEST(FlopsTable, AttributesWeightlessOperatorToEnclosingModule) {
  FlopsTable table;
  for (const char* name : {"a.attention.v.weight", "a.attention.o.weight", "head.weight"}) {
    table.AddWeight(name, 5);
  }
  table.AddForward("a.attention.v.weight", 100);
  table.AddForward(std::nullopt, 400);
  table.AddForward("a.attention.o.weight", 200);
  table.AddForward("head.weight", 300);
  const std::string text = table.ToString({.depth = 2, .top = 1}, {.forward_seconds = 1});
  EXPECT_THAT(text, ::testing::ContainsRegex("Top 1 at depth 2\n +10 +700 +70.0% +a.attention\n"));
  EXPECT_THAT(text, Not(HasSubstr("attention.v")));
}

}  // namespace
}  // namespace chunktide
