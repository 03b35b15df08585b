// Files that mix formats, and DeepSpeed's less common key aliases.

#include <format>

#include "chunktide/config.h"
#include "support/status.h"

namespace chunktide {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST(ConfigFormat, RejectsPatrickStarKeyInDeepSpeedFile) {
  for (const char* key : {"client", "default_chunk_size", "release_after_init", "use_cpu_embedding",
                          "use_fake_dist"}) {
    for (const char* other_keys :
         {R"("train_batch_size": 4)", R"("gradient_clipping": 1)",
          R"("optimizer": {"type": "Adam"})", R"("fp16": {"enabled": true}, "steps_per_print": 5)",
          R"("fp16": {"enabled": true}, "zero_optimization": {"stage": 2})"}) {
      EXPECT_ERROR(Config::FromJson(std::format(R"({{"{}": null, {}}})", key, other_keys)),
                   std::format("{} is a PatrickStar key", key));
    }
  }
  EXPECT_ERROR(Config::FromJson(
                   R"({"use_fake_dist": true, "use_cpu_embedding": true, "train_batch_size": 4})"),
               "train_batch_size suggests a DeepSpeed file");
}

TEST(ConfigFormat, FormatKeyOrDefaultsSelectFormat) {
  const char* json = R"({"use_cpu_embedding": true, "train_batch_size": 4})";
  const Config deepspeed = Config::FromJson(json, {{"chunktide.format", "deepspeed"}});
  EXPECT_EQ(deepspeed.precision, Precision::kFp32);
  EXPECT_EQ(deepspeed.gradient_clipping, 1);
  EXPECT_TRUE(deepspeed.placement.cpu_embeddings);
  EXPECT_THAT(deepspeed.warnings, IsEmpty());
  EXPECT_EQ(Config::FromJson(json, {{"chunktide.format", "patrickstar"}}).precision,
            Precision::kFp16);
  EXPECT_EQ(Config::FromJson(json, {}, {{"release_after_init", "false"}}).precision,
            Precision::kFp16);
}

TEST(ConfigFormat, FlagsDoNotMakePatrickStarFileAmbiguous) {
  const Config config = Config::FromJson(R"({"default_chunk_size": 64})",
                                         {{"train_batch_size", "4"}, {"optimizer.params.lr", "1"}});
  EXPECT_EQ(config.precision, Precision::kFp16);
  EXPECT_THAT(config.warnings, ElementsAre(HasSubstr("makes this a PatrickStar file")));
}

TEST(DeepSpeedKeys, BooleanZeroOptimizationIsStageOne) {
  EXPECT_EQ(Config::FromJson(R"({"zero_optimization": true})").distribution.stage, 1);
  EXPECT_EQ(Config::FromJson(R"({"zero_optimization": false})").distribution.stage, 0);
  EXPECT_EQ(Config::FromJson(R"({"zero_optimization": true})", {{"zero_optimization.stage", "3"}})
                .distribution.stage,
            3);
}

TEST(DeepSpeedKeys, ParamDtypeMustEqualEnabledPrecision) {
  const char* json = R"({"bf16": {"enabled": true}, "data_types": {"param_dtype": "bf16"}})";
  EXPECT_THAT(Config::FromJson(json).warnings, IsEmpty());
  EXPECT_ERROR(Config::FromJson(json, {{"bf16.enabled", "false"}}), "param_dtype is refused");
}

TEST(DeepSpeedKeys, ReadsDropLastAndEveryAliasOfDecoupledDecay) {
  EXPECT_FALSE(Config::FromJson("{}").dataloader_drop_last);
  EXPECT_TRUE(Config::FromJson(R"({"dataloader_drop_last": true})").dataloader_drop_last);
  for (const std::string key : {"adam_w_mode", "adamw_mode", "decoupled_weight_decay"}) {
    EXPECT_FALSE(Config::FromJson(R"({"optimizer": {"type": "Adam"}})",
                                  {{"optimizer.params." + key, "false"}})
                     .optimizer.decoupled_decay);
  }
}

}  // namespace
}  // namespace chunktide
