// The CLI's built-in models. tests/command compares their arithmetic with transformers.

#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "models/model.h"
#include "support/allocation_tracker.h"
#include "support/parity.h"

namespace chunktide {
namespace {

constexpr const char* kLlama =
    R"({"model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 3,
                                   "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1})";
constexpr const char* kGpt2 =
    R"({"model_type": "gpt2", "vocab_size": 32, "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 16, "initializer_range": 0.1})";

std::unique_ptr<models::Model> CreateModel(const char* json) {
  return models::Model::Create({OrThrow(ParseJsonObject(json)), "test"}, at::kFloat);
}

class Family : public ::testing::TestWithParam<const char*> {};

TEST_P(Family, MatchesPlainLibTorch) {
  ExpectParity(
      {.net_factory =
           [](Net& net) {
             const std::shared_ptr<models::Model> model = CreateModel(GetParam());
             for (const models::Model::Weight& weight : model->weights()) {
               weight.tensor.set_data(at::empty(weight.tensor.sizes()));
               net.register_parameter(absl::StrReplaceAll(weight.name, {{".", "_"}}),
                                      weight.tensor);
             }
             model->InitializeWeights();
             net.forward = [model](const at::Tensor& tokens) {
               return model->ComputeLoss(models::Batch::MakeCausal(tokens), /*training=*/true);
             };
           },
       .training_loop =
           [](TrainerUnderTest& trainer) {
             for (int step = 0; step < 10; ++step) {
               trainer.Backward(trainer.net().forward(MakeBatch(step, 24).argmax(1).view({2, 12})));
               trainer.UpdateWeights();
             }
           }});
}

INSTANTIATE_TEST_SUITE_P(, Family, ::testing::Values(kLlama, kGpt2),
                         [](const auto& info) { return info.index == 0 ? "Llama" : "Gpt2"; });

TEST(BuiltInModels, AllocateNoMemoryBeforeEngineIsCreated) {
  const AllocationTracker tracker;
  const auto model = CreateModel(
      R"({"model_type": "llama", "vocab_size": 32000, "intermediate_size": 11008, "num_hidden_layers": 32})");
  EXPECT_EQ(model->weights().size(), 291);
  EXPECT_LT(tracker.GetPeakDeviceBytes(), KiB(4));
}

}  // namespace
}  // namespace chunktide
