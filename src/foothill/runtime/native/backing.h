// The device whose memory and kernels stand behind npu. A GPU is reached only through c10's interfaces for any device,
// so the glue needs none of CUDA's headers, and its memory is touched only by torch's kernels.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>

#include "python.h"

namespace foothill {

constexpr int kMaxDevices = 16;
constexpr int kHostPool = kMaxDevices, kPinnedPool = kMaxDevices + 1, kNoPool = -1;

thread_local int serving_pool = kNoPool;  // the pool that serves this thread's CPU allocations
c10::DeviceType backing_type = at::kCPU;
std::array<c10::DeviceIndex, kMaxDevices> gpu_indices{};  // behind each npu

template <class T>
struct Scoped {
  T& variable;
  T previous;
  Scoped(T& variable, T value) : variable(variable), previous(std::exchange(variable, value)) {}
  ~Scoped() { variable = previous; }
};

int pool_of(Device device) { return device.is_cpu() ? kHostPool : device.index(); }
bool on_gpu(Device device) { return backing_type != at::kCPU && !device.is_cpu(); }

// Whose memory a tensor with this label is in.
Device backing_of(Device label) {
  if (!on_gpu(label)) return at::kCPU;
  return label.type() == kNpu ? Device(backing_type, gpu_indices.at(label.index())) : label;
}

DispatchKeySet keys_of(Device label) {
  if (label.is_cpu()) return DispatchKeySet(DispatchKey::CPU);
  return DispatchKeySet(label.type() == kNpu ? DispatchKey::PrivateUse1 : c10::computeDispatchKey({}, {}, label));
}

Tensor make_tensor(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                   int64_t offset) {
  DispatchKeySet keys = keys_of(storage.device());
  auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, dtype);
  impl->set_sizes_and_strides(sizes, strides, offset);
  return Tensor(std::move(impl));
}

// Inside it, calls go straight to kernels, and what they allocate belongs to `device`.
struct Backing {
  static constexpr auto kExcluded = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  c10::impl::ForceDispatchKeyGuard keys{DispatchKeySet(DispatchKey::BackendSelect), kExcluded};
  Scoped<int> pool;
  c10::OptionalDeviceGuard gpu;
  explicit Backing(Device device) : pool(serving_pool, on_gpu(device) ? kNoPool : pool_of(device)) {
    if (on_gpu(device)) at::globalContext().lazyInitDevice(backing_type), gpu.reset_device(backing_of(device));
  }
};

// Each pointer comes with the label of its memory.
void copy_bytes(void* to, Device to_label, const void* from, Device from_label, int64_t bytes) {
  if (bytes <= 0) return;
  if (!on_gpu(to_label) && !on_gpu(from_label)) return void(std::memcpy(to, from, bytes));
  auto borrow = [&](const void* data, Device label) {
    c10::Storage storage({}, bytes, c10::DataPtr(const_cast<void*>(data), backing_of(label)));
    return make_tensor(std::move(storage), caffe2::TypeMeta::Make<uint8_t>(), bytes, 1, 0);
  };
  Backing backing(on_gpu(to_label) ? to_label : from_label);
  borrow(to, to_label).copy_(borrow(from, from_label));
}

// All of an npu's work is on one stream of its GPU. Values never need this wait, but a clock does.
void wait_for_gpu(Device device) {
  if (!on_gpu(device)) return;
  Backing backing(device);
  c10::impl::VirtualGuardImpl gpu(backing_type);
  gpu.synchronizeStream(gpu.getStream(backing_of(device)));
}

}  // namespace foothill
