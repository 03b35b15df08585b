// Model structures that trigger known bugs in other offloading systems.

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/rnn.h>

#include <random>

#include "support/parity.h"

namespace chunktide {
namespace {

namespace nn = torch::nn;
constexpr int64_t kWidth = Net::kWidth;

// Appends an MLP to the net from `factory`, so that there are always unused weights to evict.
NetFactory AppendMlp(const NetFactory& factory) {
  return [=](Net& net) {
    factory(net);
    const auto prefix = net.forward;
    MakeMlpFactory(4)(net);
    net.forward = [prefix, mlp = net.forward](const at::Tensor& x) { return mlp(prefix(x)); };
  };
}

TEST(Models, MlpMatchesReference) { ExpectParity({}); }

TEST(Models, RepeatedLayerMatchesReference) {
  ExpectParity({AppendMlp([](Net& net) {
    net.forward = [layer = net.AddLinears(1)[0]](const at::Tensor& x) mutable {
      return layer(layer(layer(x).tanh()).tanh());
    };
  })});
}

TEST(Models, LstmMatchesReference) {
  ExpectParity({.net_factory = AppendMlp([](Net& net) {
                  net.forward = [lstm = net.AddLayer(
                                     nn::LSTM(nn::LSTMOptions(kWidth, kWidth).num_layers(2)))](
                                    const at::Tensor& x) mutable {
                    return std::get<0>(lstm(x.view({2, -1, kWidth}))).flatten(0, 1);
                  };
                }),
                .precisions = {Precision::kFp32}});
}

TEST(Models, ConvNetWithBatchNormMatchesReference) {
  ExpectParity({.net_factory = AppendMlp([](Net& net) {
                  auto input_conv =
                      net.AddLayer(nn::Conv2d(nn::Conv2dOptions(2, 8, 3).padding(1).bias(false)));
                  auto norm = net.AddLayer(nn::BatchNorm2d(8));
                  auto output_conv =
                      net.AddLayer(nn::Conv2d(nn::Conv2dOptions(8, 2, 3).padding(1)));
                  output_conv->weight.set_data(
                      output_conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
                  net.forward = [=](const at::Tensor& x) mutable {
                    return output_conv(norm(input_conv(x.view({-1, 2, 4, 4}))).tanh()).flatten(1);
                  };
                }),
                .training_loop =
                    [](TrainerUnderTest& trainer) {
                      trainer.TrainSteps(5);
                      for (const at::Tensor& buffer : trainer.net().buffers()) {
                        trainer.RecordObservation(buffer);
                      }
                    },
                .precisions = {Precision::kFp32}});
}

TEST(Models, TiedOrSparseEmbeddingMatchesReference) {
  for (const bool is_sparse : {false, true}) {
    ExpectParity({[=](Net& net) {
      auto embedding =
          net.AddLayer(nn::Embedding(nn::EmbeddingOptions(kWidth, kWidth).sparse(is_sparse)));
      net.register_parameter("head", embedding->weight);
      MakeMlpFactory(4)(net);
      net.forward = [=, mlp = net.forward](const at::Tensor& x) mutable {
        const at::Tensor hidden = mlp(embedding(x.argmax(1)));
        return is_sparse ? hidden : at::linear(hidden, embedding->weight);
      };
    }});
  }
}

TEST(Models, RepeatedCheckpointedBlockMatchesReference) {
  ExpectParity({AppendMlp([](Net& net) {
    net.forward = [layers = net.AddLinears(2)](at::Tensor x) {
      for (int call_index = 0; call_index < 6; ++call_index) {
        x = TrainerUnderTest::RunRegion(
            [layers](const at::Tensor& input) {
              return input + layers[1].ptr()->forward(layers[0].ptr()->forward(input).tanh());
            },
            x);
      }
      return x;
    };
  })});
}

NetFactory MakeCheckpointedMlpFactory(double dropout_probability) {
  return [=](Net& net) {
    net.forward = [=, layers = net.AddLinears(6)](at::Tensor x) {
      for (const nn::Linear& layer : layers) {
        x = TrainerUnderTest::RunRegion(
            [=](const at::Tensor& input) {
              return at::dropout(layer.ptr()->forward(input).tanh(), dropout_probability, true);
            },
            x);
      }
      return x;
    };
  };
}

TEST(Models, MatchesReferenceWithTwoForwardsPerBackward) {
  ExpectParity({MakeCheckpointedMlpFactory(0), [](TrainerUnderTest& trainer) {
                  for (int step = 0; step < 5; ++step) {
                    const at::Tensor chosen_loss = trainer.ComputeBatchLoss(MakeBatch(step));
                    trainer.Backward(-at::log_sigmoid(
                        4 * (chosen_loss - 2 * trainer.ComputeBatchLoss(MakeBatch(100 + step)))));
                    trainer.UpdateWeights();
                  }
                }});
}

TEST(Models, RecomputationReproducesDropoutMask) {
  ExpectParity({MakeCheckpointedMlpFactory(0.3)});
}

TEST(Models, SkipsUpdateOfParameterWithoutGradient) {
  // The three tensors share a chunk. `late_used` has no gradient before step 3, so it needs a
  // separate update count.
  auto step = std::make_shared<int>();
  ExpectParity({AppendMlp([=](Net& net) {
                  const at::Tensor always_used =
                      net.register_parameter("always_used", at::randn({kWidth}));
                  net.register_parameter("unused", at::randn({kWidth}));
                  const at::Tensor late_used =
                      net.register_parameter("late_used", at::randn({kWidth}));
                  net.forward = [=](const at::Tensor& x) {
                    return *step < 3 ? x * always_used : x * always_used + late_used;
                  };
                }),
                [=](TrainerUnderTest& trainer) {
                  for (*step = 0; *step < 6; ++*step) trainer.TrainSteps(1);
                }});
}

TEST(Models, MatchesReferenceWithDynamicControlFlow) {
  auto step = std::make_shared<uint64_t>();
  ExpectParity({[=](Net& net) {
                  net.forward = [=, experts = net.AddLinears(8),
                                 branch = net.AddLinears(1)[0]](at::Tensor x) mutable {
                    std::mt19937 generator(*step);
                    for (int layer = 0; layer < 3; ++layer) {
                      x = experts[generator() % experts.size()](x).tanh();
                    }
                    return *step >= 10 ? branch(x) : x;
                  };
                },
                [=](TrainerUnderTest& trainer) {
                  for (*step = 0; *step < 16; ++*step) trainer.TrainSteps(1);
                }});
}

TEST(Models, MatchesReferenceIfRequiresGradChangesBetweenSteps) {
  const auto set_trainable = [](Net& net, size_t layer, bool is_trainable) {
    for (const at::Tensor& weight : net.children()[layer]->parameters()) {
      weight.set_requires_grad(is_trainable);
    }
  };
  ExpectParity({[=](Net& net) {
                  MakeCheckpointedMlpFactory(0)(net);
                  for (const size_t layer : {0, 2, 4}) set_trainable(net, layer, false);
                },
                [=](TrainerUnderTest& trainer) {
                  trainer.TrainSteps(3);
                  set_trainable(trainer.net(), 2, true);
                  set_trainable(trainer.net(), 3, false);
                  trainer.TrainSteps(5);
                }});
}

TEST(Models, MatchesReferenceWithIrregularShapesAndStrides) {
  ExpectParity({AppendMlp([](Net& net) {
    const at::Tensor scalar = net.register_parameter("scalar", at::ones({}));
    const at::Tensor empty = net.register_parameter("empty", at::ones({0, kWidth}));
    const at::Tensor odd = net.register_parameter("odd", at::randn({67, kWidth}).mul(0.2));
    const at::Tensor transposed =
        net.register_parameter("transposed", at::randn({67, kWidth}).mul(0.2).t());
    const at::Tensor strided =
        net.register_parameter("strided", at::randn({3 * kWidth}).slice(0, 0, 3 * kWidth, 3));
    const at::Tensor prime = net.register_parameter("prime", at::randn({67}));
    const at::Tensor flat = at::randn({2, kWidth});
    const at::Tensor first = net.register_parameter("first", flat[0].detach());
    const at::Tensor second = net.register_parameter("second", flat[1].detach());
    net.forward = [=](const at::Tensor& x) {
      return at::linear(at::linear(x * scalar + empty.sum(0), odd, prime), transposed) * strided *
                 first +
             second;
    };
  })});
}

TEST(Models, PreservesBufferDtypeInBf16) {
  const auto net = BuildNet(MakeMlpFactory());
  const at::Tensor buffer = net->register_buffer("buffer", at::full({3}, 1.0001));
  const Engine engine(net, MakeTestConfig(Precision::kBf16));
  EXPECT_EQ(buffer.scalar_type(), at::kFloat);
  EXPECT_EQ(buffer.device(), engine.device());
  EXPECT_EQ(buffer[0].item<float>(), 1.0001F);
  EXPECT_EQ(net->parameters()[0].scalar_type(), at::kBFloat16);
}

TEST(Models, InPlaceClampPreservesMasterPrecisionOfUnmodifiedElements) {
  ExpectParity({.training_loop = [](TrainerUnderTest& trainer) {
    for (int step = 0; step < 6; ++step) {
      const torch::NoGradGuard no_grad;
      for (const at::Tensor& weight : trainer.net().parameters()) weight.clamp_(-0.125, 0.125);
      trainer.net().parameters()[2][step].zero_();
      const torch::AutoGradMode enable_grad(true);
      trainer.TrainSteps(1);
    }
  }});
}

TEST(Models, MatchesReferenceWithTwoParameterGroupsAndVaryingLr) {
  ExpectParity({.training_loop =
                    [](TrainerUnderTest& trainer) {
                      for (int step = 0; step < 6; ++step) {
                        trainer.SetLr(step % 2, 1e-3 * step);
                        trainer.TrainSteps(1);
                      }
                    },
                .make_groups =
                    [](Net& net) {
                      std::vector<ParameterGroup> groups = {
                          {{}, {.lr = 1e-2, .eps = 1e-4, .weight_decay = 0.5}},
                          {{}, {.lr = 2e-3, .beta1 = 0.5, .eps = 1e-4}}};
                      for (const at::Tensor& weight : net.parameters()) {
                        groups[weight.dim() == 1 ? 1 : 0].weights.push_back(weight);
                      }
                      return groups;
                    }});
}

TEST(Models, ConstructorRejectsUnsupportedParametersWithoutModifyingModel) {
  const auto net = BuildNet(MakeMlpFactory(2));
  const at::Tensor weight = net->parameters()[0];
  EXPECT_ERROR(Engine(net, {}, {{{weight}}, {{weight}}}),
               "layer0.weight is in two parameter groups");
  EXPECT_ERROR(Engine(net, {}, {{{at::ones({1})}}}), "not one of the model's weights");
  {
    const Engine engine(net, {});
    EXPECT_ERROR(Engine(net, {}), "already belongs to an engine");
  }
  const at::Tensor extra = net->register_parameter("extra", weight.detach()[1]);
  EXPECT_ERROR(Engine(net, {}), "separate parameters over the same memory");
  extra.set_data(at::ones({2}, at::kDouble));
  EXPECT_ERROR(Engine(net, {}), "extra is a CPUDoubleType");
  EXPECT_NE(weight.data_ptr(), nullptr);
}

}  // namespace
}  // namespace chunktide
