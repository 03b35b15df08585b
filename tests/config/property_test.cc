#include <random>

#include "absl/strings/ascii.h"
#include "base/file.h"
#include "support/config_properties.h"
#include "support/status.h"

namespace chunktide {
namespace {

std::vector<std::string> ReadSampleConfigs() {
  std::vector<std::string> samples;
  for (const auto& entry :
       std::filesystem::directory_iterator(CHUNKTIDE_TESTS_DIRECTORY "/configs")) {
    samples.push_back(OrThrow(ReadFile(entry.path(), MiB(1))));
  }
  std::ranges::sort(samples);
  return samples;
}

// Serializes `value` with random case, quoting, whitespace, comments and member order.
std::string SerializeRandomly(const Json::Value& value, std::mt19937& random) {
  const auto choose = [&](const std::vector<std::string>& choices) {
    return choices[random() % choices.size()];
  };
  const auto randomize_case = [&](const std::string& text) {
    return choose({text, absl::AsciiStrToUpper(text), absl::AsciiStrToLower(text)});
  };
  if (value.isString()) return randomize_case(ToJson(value));
  if (value.isNull()) return "null";
  if (!value.isObject() && !value.isArray()) {
    return choose(
        {ToJson(value), '"' + randomize_case(ToJson(value)) + '"', "\" " + ToJson(value) + " \""});
  }
  std::vector<std::string> members;
  for (auto member = value.begin(); member != value.end(); ++member) {
    members.push_back((value.isObject() ? randomize_case(ToJson(member.name())) + ":" : "") +
                      SerializeRandomly(*member, random));
  }
  if (value.isObject()) {
    members.emplace_back(R"("_comment": {"fp16": 1})");
    std::ranges::shuffle(members, random);
  }
  std::string text = value.isObject() ? "{" : "[";
  for (const std::string& member : members) {
    text += choose({"", "\r\n\t", " /* \"a\": 1, */ ", " // }\n"}) + member +
            (&member == &members.back() ? choose({"", ","}) : ",");
  }
  return text + (value.isObject() ? "}" : "]");
}

TEST(ConfigProperty, CaseWhitespaceAndCommentsDoNotChangeResult) {
  for (int seed = 0; const std::string& sample : ReadSampleConfigs()) {
    const ConfigAnalysis reference = OrThrow(AnalyzeConfig(sample, {}, {}));
    for (const int end = seed + 30; seed < end; ++seed) {
      std::mt19937 random(seed);
      const std::string text = (seed % 2 == 0 ? "\xEF\xBB\xBF" : "") +
                               SerializeRandomly(OrThrow(ParseJsonObject(sample)), random);
      const ConfigAnalysis variant = OrThrow(AnalyzeConfig(text, {}, {}));
      ASSERT_EQ(variant.status.ok(), reference.status.ok())
          << "seed " << seed << ": " << variant.status;
      ASSERT_EQ(ToJsonValue(variant.config), ToJsonValue(reference.config)) << "seed " << seed;
      ASSERT_EQ(variant.key_statuses.size(), reference.key_statuses.size()) << "seed " << seed;
    }
  }
}

TEST(ConfigProperty, InvalidValueOfAppliedKeyReportsKeyAndLineNumber) {
  for (const std::string& sample : ReadSampleConfigs()) {
    const ConfigAnalysis reference = OrThrow(AnalyzeConfig(sample, {}, {}));
    for (const auto& [key, status] : reference.key_statuses) {
      if (status != KeyStatus::kApplied || !reference.status.ok()) continue;
      const Json::Value root = OrThrow(ParseJsonObject(sample));
      const Json::Path path(key);
      const Json::Value& value = path.resolve(root);
      // Any string is a valid path, so a path key needs a number.
      const char* invalid_value = key.ends_with("output_file") ? "7" : "\"wrong\"";
      const std::string text = sample.substr(0, value.getOffsetStart()) + invalid_value +
                               sample.substr(value.getOffsetLimit());
      EXPECT_ERROR(Config::FromJson(text),
                   "line " + std::to_string(GetLineNumber(value, sample)) + ": " + key);
    }
  }
}

TEST(ConfigProperty, CorruptFilesAreRejectedOrValid) {
  const std::vector<std::string> samples = ReadSampleConfigs();
  std::mt19937 random(1);
  int rejected_count = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    std::string text = samples[random() % samples.size()];
    text.replace(random() % text.size(), random() % 3, 1, "0189-.e\"[]{},:\\ \xff"[random() % 17]);
    CheckAnyConfig(text);
    rejected_count += AnalyzeConfig(text, {}, {}).ok() ? 0 : 1;
  }
  EXPECT_THAT(rejected_count, ::testing::AllOf(::testing::Gt(100), ::testing::Lt(900)));
}

}  // namespace
}  // namespace chunktide
