// Autocast as one boxed kernel. torch's own templates would double the time that the glue takes to build.
#pragma once

#include <span>

#include "python.h"

namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType);
Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}  // namespace at::autocast

namespace foothill {

struct AutocastKernel : c10::OperatorKernel {
  enum Policy { kLowerPrecision, kFloat32, kFloat32Result, kWidest } policy;

  explicit AutocastKernel(int64_t policy) : policy(Policy(policy)) {}

  static bool eligible(const IValue& value) {
    if (!value.isTensor() || !value.toTensor().defined()) return false;
    const Tensor& tensor = value.toTensor();
    return tensor.is_privateuseone() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
  }

  static void cast(IValue& value, at::ScalarType type) {
    if (eligible(value)) value = at::autocast::cached_cast(type, value.toTensor(), kNpu);
    if (!value.isTensorList()) return;
    c10::List<Tensor> items;
    for (const IValue& item : value.toListRef())
      items.push_back(at::autocast::cached_cast(type, item.toTensor(), kNpu));
    value = std::move(items);
  }

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(DispatchKey::AutocastPrivateUse1);
    std::span arguments(stack->end() - op.schema().arguments().size(), stack->end());
    if (policy == kFloat32Result) {
      IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
      if (eligible(arguments[0]) && dtype.isNone()) dtype = at::kFloat;
    } else {
      at::ScalarType type = policy == kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(kNpu);
      for (const IValue& value : arguments) {
        if (policy == kWidest && eligible(value)) type = c10::promoteTypes(type, value.toTensor().scalar_type());
      }
      for (IValue& value : arguments) cast(value, type);
    }
    op.callBoxed(stack);
  }
};

}  // namespace foothill
