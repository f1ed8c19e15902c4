// Registers the device with torch when the library is loaded. This is the only translation unit,
// because most of the build's time goes on torch's headers.
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "kernels.h"
#include "runtime.h"

namespace sim {

C10_REGISTER_GUARD_IMPL(PrivateUse1, Runtime);

static torch::CppFunction cpu_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>();
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(cpu_kernel()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", sim::empty);
  library.impl("empty_strided", sim::empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("_copy_from", sim::copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("record_stream", record_stream);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library.impl("native_dropout", sim::dropout);

  // These touch no data, so torch's own versions serve any device.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));

  // These have default kernels, which come before the fallback and do not work through it.
  for (const char* name : {"convolution", "convolution_backward", "mse_loss", "smooth_l1_loss"}) {
    library.impl(name, cpu_kernel());
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
}

// What the Python side calls, as torch.ops.sim.
TORCH_LIBRARY(sim, library) {
  c10::SetAllocator(kSim, &DeviceMemory::get());
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  library.def("configure", [](int64_t devices, int64_t memory, bool float64, bool streams,
                              bool keeps_parameters, bool max_keeps_nan) {
    settings = {devices, memory, float64, streams, keeps_parameters, max_keeps_nan};
  });
  library.def("host_waits", [] { return timeline.host_waits(); });
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
}

}  // namespace sim
