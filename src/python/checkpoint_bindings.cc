#include "base/throw.h"
#include "checkpoint/latest.h"
#include "engine/model_checkpoint.h"
#include "engine/weight_layout.h"
#include "python/bindings.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

// `specs` gives each tensor's name, dtype and shape. `get_next_tensor` returns their values in that
// order, so that only one needs to be in memory.
void WriteSafetensors(const fs::path& path, const NamedTensors& specs,
                      const std::function<at::Tensor()>& get_next_tensor) {
  std::vector<TensorInfo> infos;
  for (const auto& [name, spec] : specs) infos.push_back(DescribeTensor(name, spec));
  OrThrow(ReplaceFile(path, [&](const fs::path& temporary_path) {
    const SafetensorsWriter writer = OrThrow(SafetensorsWriter::Create(temporary_path, infos));
    for (size_t index = 0; index < specs.size(); ++index) {
      const auto& [name, spec] = specs[index];
      const at::Tensor values = get_next_tensor().cpu().contiguous();
      if (values.dtype() != spec.dtype() || values.sizes() != spec.sizes()) {
        throw Error(c10::str(name, " is ", values.dtype(), values.sizes(), ", expected ",
                             spec.dtype(), spec.sizes()));
      }
      OrThrow(writer.Write(index, Bytes(), values.const_data_ptr(), infos[index].GetByteSize()));
    }
    return writer.Finish();
  }));
}

void ExportInDtype(const fs::path& checkpoint, const fs::path& output_directory,
                   std::optional<at::ScalarType> dtype, bool trainable_only, bool overwrite) {
  std::optional<Precision> precision;
  for (const Precision candidate : {Precision::kFp32, Precision::kBf16, Precision::kFp16}) {
    if (ToScalarType(candidate) == dtype) precision = candidate;
  }
  Export(checkpoint, output_directory, {precision, trainable_only, overwrite});
}

}  // namespace

void BindCheckpoints(py::module_& module) {
  py::class_<SaveOptions>(module, "SaveOptions")
      .def(py::init([](const std::string& name, int keep,
                       const std::map<std::string, py::bytes>& state, bool save_latest,
                       const std::vector<std::string>& excluded_weights) {
        SaveOptions options{name, keep, {state.begin(), state.end()}, save_latest};
        options.create_latest_file = true;
        options.excluded_weights = excluded_weights;
        return options;
      }));
  py::class_<LoadOptions>(module, "LoadOptions")
      .def(py::init([](const std::string& name, bool weights_only, bool strict) {
        return LoadOptions{.name = name, .weights_only = weights_only, .strict = strict};
      }));
  using LossScale = std::tuple<double, int, int64_t>;
  py::class_<Progress>(module, "Progress")
      .def(py::init([](int64_t steps, int64_t updates, const LossScale& loss_scale) {
        return Progress{steps, updates, std::make_from_tuple<LossScaleState>(loss_scale)};
      }))
      .def_readonly("steps", &Progress::steps)
      .def_readonly("updates", &Progress::updates)
      .def_readwrite("schedule_start", &Progress::schedule_start)
      .def_property_readonly("loss_scale", [](const Progress& progress) {
        const auto& [scale, hysteresis, clean_steps] = progress.loss_scale;
        return LossScale(scale, hysteresis, clean_steps);
      });
  py::class_<Checkpoint>(module, "Checkpoint")
      .def_readonly("path", &Checkpoint::path)
      .def_readonly("progress", &Checkpoint::progress)
      .def_readonly("groups", &Checkpoint::groups)
      .def("get_state", [](const Checkpoint& checkpoint, const std::string& name) {
        const auto entry = checkpoint.state.find(name);
        return py::bytes(entry == checkpoint.state.end() ? "" : entry->second);
      });
  module.def("find_latest_name", WithoutGil([](const fs::path& directory) {
               return OrThrow(FindLatestName(directory));
             }));
  module.def("read_checkpoint", WithoutGil(&ReadCheckpoint));
  module.def("export", WithoutGil(&ExportInDtype));
  module.def("write_safetensors", WithoutGil(&WriteSafetensors));
  module.def("get_safetensors_dtype",
             [](const at::Tensor& tensor) { return DescribeTensor("a tensor", tensor).dtype; });
}

}  // namespace chunktide
