#include "chunktide/config.h"

#include "base/bytes.h"
#include "config/validate.h"
#include "support/status.h"

namespace chunktide {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST(Config, DefaultsMatchDeepSpeed) {
  const Config config = Config::FromJson("{}");
  EXPECT_EQ(config.optimizer.lr, 1e-3);
  EXPECT_EQ(config.optimizer.weight_decay, 0);
  EXPECT_EQ(config.gradient_clipping, 1);
  EXPECT_EQ(config.precision, Precision::kFp32);
  EXPECT_EQ(config.micro_batch_size * config.gradient_accumulation_steps, 1);
  EXPECT_FALSE(config.device_budget);
}

TEST(Config, AcceptsCommentsMixedCaseAndQuotedValues) {
  const Config config = Config::FromJson(
      "\xEF\xBB\xBF{ // comment\r\n"
      R"("_note": 1, "Train_Batch_Size": "8", "gradient_accumulation_steps": 2.0, "gradient_clipping": null,
         "optimizer": {"type": "ADAM", "params": {"lr": "1e-4", "betas": [0.8, "0.9"], "adam_w_mode": "False", "eps": "auto"}},
         "bfloat16": {"enabled": "true"}, "fp16": {"enabled": "auto"}, "scheduler": null,
         "zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": 15099494.4, "offload_optimizer": {"device": "none"}},
         "chunktide": {"device_budget": "8 GiB", "host_budget": 1e9,},})");
  EXPECT_EQ(config.micro_batch_size, 4);
  EXPECT_EQ(config.optimizer.lr, 1e-4);
  EXPECT_EQ(config.optimizer.beta2, 0.9);
  EXPECT_FALSE(config.optimizer.decoupled_decay);
  EXPECT_EQ(config.precision, Precision::kBf16);
  EXPECT_FALSE(config.offload_optimizer);
  EXPECT_EQ(config.device_budget, GiB(8).count());
  EXPECT_EQ(config.host_budget, 1'000'000'000);
  EXPECT_THAT(config.warnings, IsEmpty());
}

TEST(Config, OverriddenBatchSizeKeepsMicroBatchSizeIfDivisible) {
  const char* json =
      R"({"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2})";
  for (const auto& [total, micro_batch_size] : {std::pair(8, 2), std::pair(3, 1)}) {
    const Config config = Config::FromJson(json, {{"train_batch_size", std::to_string(total)}});
    EXPECT_EQ(config.micro_batch_size, micro_batch_size);
    EXPECT_EQ(config.gradient_accumulation_steps, total / micro_batch_size);
  }
}

TEST(Config, TrainBatchSizeCountsAllMicroBatchesAndRanks) {
  Config config{.micro_batch_size = 2, .gradient_accumulation_steps = 3};
  EXPECT_EQ(config.GetTrainBatchSize(), 6);
  config.distribution.ranks = 4;
  EXPECT_EQ(config.GetTrainBatchSize(), 24);
}

TEST(Config, ErrorsIncludeKeyAndLineNumber) {
  for (const auto& [json, message] : std::vector<std::pair<std::string, std::string>>{
           {"{\n\"gradient_clipping\": \"much\"}", "line 2: gradient_clipping must be a number"},
           {"{\"optimizer\": {\"params\":\n\n{\"betas\": [0.9, 1]}}}",
            "line 3: optimizer.params.betas must be at least 0 and below 1"},
           {R"({"train_batch_size": 5, "gradient_accumulation_steps": 2})",
            "train_batch_size is 5"},
           {R"({"fp16": {"enabled": true}, "bf16": {"enabled": true}})",
            "fp16.enabled contradicts bf16.enabled"},
           {R"({"bf16": true})", "bf16 must be an object"},
           {R"({"gradient_clipping": {"value": 1}})", "must be a single value"},
           {"{\"a\": 1,\n\"a\": 2}", "line 2"},
           {"{\"a\": 1,\n\"A\": 2}", "defined again"},
           {R"({"scheduler": {"type": "WarmupDecayLR"}})",
            "line 1: scheduler is missing the required key scheduler.params.total_num_steps"},
           {"{\"a\": 1\n\"b\": 2}", "line 2"},
           {R"({"chunktide": {"device_budget": "lots"}})", "is not a size"},
           {"[]", "expected a JSON object"},
           {"{\"a\":" + std::string(100, '[') + std::string(100, ']') + "}",
            "nested more than 64 deep"},
           {"{" + std::string(1 << 20, ' ') + "}", "at most 1.00 MiB"},
       }) {
    EXPECT_ERROR(Config::FromJson(json), message);
  }
}

TEST(Config, RejectsUnsupportedKeysThatAffectResults) {
  EXPECT_ERROR(Config::FromJson(R"({"optimizer": {"type": "Muon"}})"),
               "optimizer.type is \"Muon\"");
  EXPECT_ERROR(Config::FromJson(R"({"optimizer": {"params": {"amsgrad": true}}})"),
               "amsgrad is refused");
  EXPECT_ERROR(Config::FromJson(R"({"zero_optimization": {"zenflow": {"topk_ratio": 0.1}}})"),
               "zenflow is refused");
  EXPECT_THAT(
      Config::FromJson(R"({"curriculum_learning": {"enabled": false, "min_difficulty": 8}})")
          .warnings,
      IsEmpty());
}

TEST(Config, AcceptsCommonValuesForDisabledFeatures) {
  EXPECT_THAT(
      Config::FromJson(
          R"({"compression_training": {"sparse_pruning": {"shared_parameters": {"enabled": false, "method": "l1"}}}})")
          .warnings,
      IsEmpty());
  EXPECT_ERROR(
      Config::FromJson(
          R"({"compression_training": {"a": {"enabled": false}, "b": {"enabled": true}}})"),
      "is refused");
  for (const std::string interval : {"0", "1e10", "Infinity", "\"inf\""}) {
    EXPECT_EQ(Config::FromJson(R"({"steps_per_print": )" + interval + "}").steps_per_print,
              std::numeric_limits<int>::max());
  }
}

TEST(Config, UnknownKeyWarningSuggestsSimilarKey) {
  EXPECT_THAT(Config::FromJson(R"({"zero_optimization": {"overlap_com": true}})").warnings,
              ElementsAre(HasSubstr("zero_optimization.overlap_com is unknown, and has no effect. "
                                    "Did you mean zero_optimization.overlap_comm?")));
}

TEST(Config, AutoUsesCallerValueOrDefaultOrIsReported) {
  const char* json =
      R"({"optimizer": {"params": {"lr": "auto", "betas": "auto"}}, "bf16": {"enabled": "auto"}, "gradient_clipping": 3,
      "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto", "warmup_max_lr": "auto"}}})";
  EXPECT_ERROR(Config::FromJson(json),
               "got no value from the caller: scheduler.params.total_num_steps");
  const Config config = Config::FromJson(json, {},
                                         {{"scheduler.params.total_num_steps", "70"},
                                          {"scheduler.params.warmup_num_steps", "5"},
                                          {"optimizer.params.betas", "[0.5, 0.6]"},
                                          {"gradient_clipping", "2"},
                                          {"optimizer.params.eps", "0.25"}});
  const Schedule schedule = config.schedule.value_or(Schedule());
  EXPECT_EQ(schedule.total_steps, 70);
  EXPECT_EQ(schedule.warmup_steps, 1000);
  EXPECT_THAT(schedule.max_lr, IsEmpty());
  EXPECT_EQ(config.optimizer.lr, 5e-5);
  EXPECT_EQ(config.optimizer.beta2, 0.6);
  EXPECT_EQ(config.optimizer.eps, 0.25);
  EXPECT_EQ(config.gradient_clipping, 3);
  EXPECT_EQ(config.precision, Precision::kFp32);
}

TEST(Config, SharedKeysHaveDifferentSemanticsInPatrickStarFormat) {
  const std::string shared =
      R"("optimizer": {"type": "Adam", "params": {"weight_decay": 0.1}}, "gradient_clipping": 2})";
  const Config deepspeed = Config::FromJson("{" + shared);
  const Config patrickstar =
      Config::FromJson(R"({"use_fake_dist": false, "release_after_init": false, )" + shared);
  const auto get_settings = [](const Config& c) {
    return std::tuple(c.optimizer.lr, c.optimizer.decoupled_decay, c.gradient_clipping,
                      c.gradient_clamp, c.precision);
  };
  EXPECT_EQ(get_settings(deepspeed), std::tuple(1e-3, true, 2, 0, Precision::kFp32));
  EXPECT_EQ(get_settings(patrickstar), std::tuple(1e-2, false, 0, 2, Precision::kFp16));
  EXPECT_EQ(patrickstar.loss_scaling.fixed, 1);
  EXPECT_ERROR(Config::FromJson(R"({"client": {}})", {{"bf16.enabled", "true"}}),
               "contradicts PatrickStar's format");
}

TEST(Config, AmpSelectsFp16WithDynamicLossScale) {
  const Config config = Config::FromJson(
      R"({"amp": {"enabled": true, "opt_level": "O2"}, "fp16": {"loss_scale": 8}})");
  EXPECT_EQ(config.precision, Precision::kFp16);
  EXPECT_EQ(config.loss_scaling.fixed, 0);
  EXPECT_EQ(Config::FromJson(R"({"amp": {"enabled": true, "opt_level": "O0"}})").precision,
            Precision::kFp32);
  EXPECT_ERROR(Config::FromJson(R"({"amp": {"enabled": true}, "fp16": {"enabled": true}})"),
               "amp.enabled contradicts fp16.enabled");
  EXPECT_ERROR(Config::FromJson(R"({"torch_autocast": {"enabled": true, "dtype": "bfloat16"}})"),
               "torch_autocast is refused");
}

TEST(Config, RejectsTrainBatchSizeThatWouldOverflow) {
  constexpr const char* kJson =
      R"({"train_micro_batch_size_per_gpu": 1073741824, "gradient_accumulation_steps": 1073741824})";
  Config config = Config::FromJson(kJson);
  EXPECT_EQ(config.GetTrainBatchSize(), int64_t{1} << 60);
  config.distribution.ranks = 8;
  EXPECT_ERROR(OrThrow(ValidateSettings(config)), "x the number of ranks (8)");
  EXPECT_ERROR(Config::FromJson(kJson, {{"chunktide.ranks", "8"}}), "must be below 2^62");
}

TEST(Config, ValidatesValuesSetInCode) {
  EXPECT_OK(ValidateSettings(Config()));
  EXPECT_ERROR(OrThrow(ValidateSettings(Config{.gradient_accumulation_steps = 0})),
               "gradient_accumulation_steps is 0");
  EXPECT_ERROR(OrThrow(ValidateSettings(Hyperparameters{.lr = std::nan("")}, UpdateRule::kAdam)),
               "lr is nan");
}

}  // namespace
}  // namespace chunktide
