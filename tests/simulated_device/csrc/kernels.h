// Every operator that computes: it runs on the CPU, under the rules of a real device.
#pragma once

#include <ATen/native/CPUFallback.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>

#include <cmath>

#include "generator.h"
#include "tensors.h"

namespace sim {

using Arguments = c10::IValue*;

// The device of the operands, of which only scalars that are read may be on the CPU.
inline c10::Device common_device(const c10::FunctionSchema& schema, Arguments arguments) {
  std::optional<c10::Device> common;
  auto check = [&](const Tensor& tensor, bool is_written) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0 && !is_written)) return;
    TORCH_CHECK(!common || *common == tensor.device(),
                "Expected all tensors to be on the same device, but ", schema.name(), " got ",
                *common, " and ", tensor.device());
    common = tensor.device();
  };
  for (size_t i = 0; i < schema.arguments().size(); i++) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    bool is_written = alias && alias->isWrite();
    if (arguments[i].isTensor()) {
      check(arguments[i].toTensor(), is_written);
    } else if (arguments[i].isTensorList()) {
      for (const Tensor& tensor : arguments[i].toTensorVector()) check(tensor, is_written);
    }
  }
  // Indices are not checked, since they may be on the CPU. The tensor that they index may not.
  TORCH_CHECK(!common || !common->is_cpu(), "Expected all tensors to be on the same device, but ",
              schema.name(), " got a cpu tensor with sim indices or a sim generator");
  return common.value_or(c10::Device(kSim, current_device));
}

inline void use_device_generator(const c10::FunctionSchema& schema, Arguments arguments,
                                 c10::Device device) {
  std::optional<int> position = schema.argumentIndexWithName("generator");
  if (!position) return;
  c10::IValue& argument = arguments[*position];
  at::Generator chosen =
      argument.isNone() ? default_generator(device.index()) : argument.toGenerator();
  argument = at::check_generator<Generator>(chosen)->host();
}

inline void drop_nan_from_infinity_norm(const c10::FunctionSchema& schema, Arguments arguments) {
  if (schema.name() != "aten::linalg_vector_norm") return;
  if (arguments[1].toScalar().toDouble() == INFINITY) {
    arguments[0] = arguments[0].toTensor().cpu().nan_to_num(0, INFINITY, -INFINITY);
  }
}

// Whether the host needs the result, or its size, before it can go on.
inline bool makes_host_wait(const c10::OperatorHandle& op) {
  // Indexing has the tag for the sake of masks, and those have gone through nonzero by now.
  if (op.schema().name() == "aten::index") return false;
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Lock lock;
  const c10::FunctionSchema& schema = op.schema();
  Arguments arguments = stack->data() + stack->size() - schema.arguments().size();
  c10::Device device = common_device(schema, arguments);
  {
    bool was_inside = std::exchange(inside_kernel, true);
    auto restore = c10::make_scope_exit([&] { inside_kernel = was_inside; });
    use_device_generator(schema, arguments, device);
    if (!settings.max_keeps_nan) drop_nan_from_infinity_norm(schema, arguments);
    at::native::cpu_fallback(op, stack, /*error_on_views=*/true);

    // The fallback puts results beside the first operand, which may have been a CPU scalar.
    for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
      if (result->isTensor() && result->toTensor().defined() && result->toTensor().is_cpu()) {
        *result = result->toTensor().to(device);
      }
    }
  }
  if (makes_host_wait(op)) timeline.synchronize_stream(current_lane(device));
}

// The CPU's kernel takes no generator, so it would draw from the CPU's own.
inline std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p,
                                          std::optional<bool> train) {
  double keep = train.value_or(true) ? 1 - p : 1;
  Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(keep);
  return {input.mul(mask).mul_(keep == 0 ? 0 : 1 / keep), mask};
}

}  // namespace sim
