#include <chunktide/chunktide.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::nn::Sequential model(torch::nn::Linear(64, 512), torch::nn::GELU(),
                              torch::nn::Linear(512, 1));
  chunktide::Engine engine(model, chunktide::Config::FromFile("ds_config.json"));
  for (int step = 0; step < 100; ++step) {
    const torch::Tensor x = torch::randn({32, 64}, engine.device());
    const torch::Tensor loss = torch::mse_loss(model->forward(x), x.sum(1, /*keepdim=*/true));
    engine.Backward(loss);
    engine.Step();
    std::cout << loss.item<float>() << '\n';
  }
}
