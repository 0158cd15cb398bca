// A CUDA device for a torch that has none: an allocator, a guard and a generator cannot be written in Python.
// Its addresses have a high bit set, so the host crashes if it touches them. Its kernels are the CPU's.
#define AT_PER_OPERATOR_HEADERS
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

using namespace c10;
using at::Tensor;

namespace {

constexpr uintptr_t kFar = uintptr_t(1) << 55;
void* flip(const void* data) {
  return data ? reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data) ^ kFar) : nullptr;
}

struct Launch {
  OperatorHandle op;
  Stack arguments, results;  // CPU tensors that do not keep their memory alive
};
std::vector<std::vector<Launch>> graphs;
thread_local bool capturing = false;
thread_local DeviceIndex current = 0;
int64_t waits = 0;

struct Allocation {
  void* data;
  size_t bytes;
  bool pooled;  // by a capture, whose memory outlives its tensors
};

struct MockAllocator
    : DeviceAllocator{DataPtr allocate(size_t bytes) override{
          void* data = bytes ? std::memset(std::aligned_alloc(512, (bytes + 511) / 512 * 512), 0xff, bytes) : nullptr;
auto release = [](void* context) {
  std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  if (allocation->data) std::memset(allocation->data, 0xff, allocation->bytes);  // NaN, for whoever still reads it
  if (!allocation->pooled) std::free(allocation->data);
};
return {flip(data), new Allocation{data, bytes, capturing}, release, {kCUDA, current}};
}  // namespace
void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(flip(to), flip(from), bytes); }
bool initialized() override { return true; }
void emptyCache(MempoolId_t) override {}
void recordStream(const DataPtr&, Stream) override {}
CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
void resetAccumulatedStats(DeviceIndex) override {}
void resetPeakStats(DeviceIndex) override {}
}
&allocator = *new MockAllocator;

struct MockGuard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, current}; }
  Device exchangeDevice(Device to) const override { return {kCUDA, std::exchange(current, to.index())}; }
  void setDevice(Device to) const override { current = to.index(); }
  void uncheckedSetDevice(Device to) const noexcept override { current = to.index(); }
  void synchronizeStream(const Stream&) const override { ++waits; }
};

struct MockGenerator : GeneratorImpl {
  uint64_t value = 0;

  MockGenerator() : GeneratorImpl({kCUDA, 0}, DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { value = seed; }
  uint64_t current_seed() const override { return value; }
  uint64_t seed() override { return value; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl&) override {}
  intrusive_ptr<TensorImpl> get_state() const override { return {}; }
  GeneratorImpl* clone_impl() const override { return new MockGenerator; }
};

Tensor make(Storage storage, const Tensor& like) {
  DispatchKeySet keys(storage.device_type() == kCUDA ? DispatchKey::CUDA : DispatchKey::CPU);
  Tensor tensor(make_intrusive<TensorImpl>(std::move(storage), keys, like.dtype()));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj()), tensor._set_neg(like.is_neg());
  return tensor;
}

DataPtr uploaded(const Storage& host) {
  DataPtr data = allocator.allocate(host.nbytes());
  if (data) std::memcpy(flip(data.get()), host.data(), host.nbytes());
  return data;
}

template <class Convert>
IValue map_tensors(const IValue& value, Convert convert) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(convert(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  impl::GenericList items(value.toList().elementType());
  for (const IValue& item : value.toListRef()) items.push_back(map_tensors(item, convert));
  return items;
}

void run_on_cpu(const OperatorHandle& op, Stack& stack) {
  impl::ForceDispatchKeyGuard keys(DispatchKeySet(DispatchKey::BackendSelect),
                                   autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
}

void kernel(const OperatorHandle& op, Stack* stack) {
  const std::string& name = op.schema().name();
  const auto& schema = op.schema().arguments();
  bool copies = name == "aten::copy_",
       mixes = copies || name.find("index") != name.npos || name.find("ctc") != name.npos;
  std::vector<std::pair<Tensor, Tensor>> pairs;  // on the GPU, and the CPU's alias
  std::optional<Device> device;
  auto near = [&](const Tensor& tensor) {
    if (!tensor.is_cuda()) {
      TORCH_CHECK(tensor.is_cpu() && (mixes || !tensor.dim()), "mock GPU: ", name, " got a tensor on ",
                  tensor.device());
      TORCH_CHECK(!capturing || !(mixes || tensor.dim()), "mock GPU: ", name, " uses the host's memory in a capture");
      return tensor;
    }
    TORCH_CHECK(copies || !device || *device == tensor.device(), "mock GPU: ", name, " got tensors on two GPUs");
    device = tensor.device();
    Storage storage({}, tensor.storage().nbytes(), DataPtr(flip(tensor.storage().data()), kCPU), GetAllocator(kCPU),
                    tensor.storage().resizable());
    for (auto& [far, alias] : pairs) {
      if (far.is_same(tensor)) return alias;
      if (far.storage().is_alias_of(tensor.storage())) storage = alias.storage();
    }
    return pairs.emplace_back(tensor, make(storage, tensor)).second;
  };
  Stack call;
  for (size_t index = 0; index < schema.size(); ++index) {
    const IValue& value = (*stack)[stack->size() - schema.size() + index];
    call.push_back(map_tensors(value, near));
    if (value.isDevice() && value.toDevice().is_cuda()) device = value.toDevice(), call.back() = Device(kCPU);
    TORCH_CHECK(!copies || !value.isBool() || !value.toBool() || pairs.size() == 2, "mock GPU: an asynchronous copy");
    if (schema[index].name() == "generator") {
      TORCH_CHECK(value.isGenerator() && value.toGenerator().device().is_cuda(), "mock GPU: ", name,
                  " needs a generator");
      TORCH_CHECK(!capturing, "mock GPU: ", name, " draws in a capture");
      call.back() = at::detail::createCPUGenerator(value.toGenerator().current_seed());
    }
  }
  stack->resize(stack->size() - schema.size());
  TORCH_CHECK(name.starts_with("aten::") || !device || device->index() == current, "mock GPU: a launch on another GPU");
  DeviceIndex before = std::exchange(current, device && device->has_index() ? device->index() : current);
  std::shared_ptr<void> restore(nullptr, [&](void*) { current = before; });

  // A captured kernel runs only to learn the shapes of its results, and what it wrote is put back.
  std::vector<std::pair<void*, std::string>> saved;
  if (capturing) {
    TORCH_CHECK(!op.hasTag(at::Tag::data_dependent_output) &&
                    (name == "aten::index" || !op.hasTag(at::Tag::dynamic_output_shape)),
                "mock GPU: ", name, " waits in a capture");
    for (auto& [far, alias] : pairs) {
      auto* data = static_cast<char*>(alias.storage().mutable_data());
      saved.emplace_back(data, std::string(data, data + alias.storage().nbytes()));
    }
    graphs.back().push_back({op, call});
  }
  run_on_cpu(op, call);

  for (auto& [far, alias] : pairs) {
    if (alias.storage().data() != flip(far.storage().data())) {
      far.storage().set_data_ptr_noswap(uploaded(alias.storage())), far.storage().set_nbytes(alias.storage().nbytes());
      alias.storage().set_data_ptr_noswap({flip(far.storage().data()), kCPU});
    }
    if (far.sizes() != alias.sizes() || far.strides() != alias.strides())
      far.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  }
  auto far = [&](const Tensor& result) {
    for (auto& [argument, alias] : pairs) {
      if (alias.is_same(result)) return argument;
      if (alias.storage().is_alias_of(result.storage())) return make(argument.storage(), result);
    }
    if (copies) return result;
    return make(Storage({}, result.storage().nbytes(), uploaded(result.storage()), &allocator, true), result);
  };
  for (const IValue& result : call) {
    stack->push_back(map_tensors(result, far));
    if (capturing) graphs.back().back().results.push_back(map_tensors(stack->back(), near));
  }
  for (auto& [data, bytes] : saved) std::ranges::copy(bytes, static_cast<char*>(data));
}

void rearrange(const OperatorHandle& op, Stack* stack) { op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack); }

struct MockHooks : at::CUDAHooksInterface {
  void init() const override {}
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    static auto generator = at::make_generator<MockGenerator>();
    return generator;
  }
};

}  // namespace

extern "C" {

void mock_install() {
  SetAllocator(kCUDA, &allocator);
  impl::device_guard_impl_registry[size_t(kCUDA)] = new MockGuard;
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) MockHooks;  // torch has long made its own
}

void mock_register(const char* name, const char* overload, bool only_rearranges) {
  auto function = only_rearranges ? KernelFunction::makeFromBoxedFunction<rearrange>()
                                  : KernelFunction::makeFromBoxedFunction<kernel>();
  new RegistrationHandleRAII(
      Dispatcher::singleton().registerImpl({name, overload}, DispatchKey::CUDA, function, {}, nullptr, "mock GPU"));
}

int64_t mock_waits() { return waits; }
int64_t mock_begin_capture() { return capturing = true, graphs.emplace_back(), graphs.size() - 1; }
void mock_end_capture() { capturing = false; }

const char* mock_replay(int64_t graph) {
  static std::string error;
  try {
    for (const Launch& launch : graphs.at(graph)) {
      Stack call = launch.arguments;
      run_on_cpu(launch.op, call);
      std::vector<Tensor> places, values;
      for (size_t index = 0; index < call.size(); ++index) {
        map_tensors(launch.results[index], [&](const Tensor& place) { return places.emplace_back(place); });
        map_tensors(call[index], [&](const Tensor& value) { return values.emplace_back(value); });
      }
      for (size_t index = 0; index < places.size(); ++index) {
        const Storage &to = places[index].storage(), &from = values[index].storage();
        if (to.data() != from.data()) std::memcpy(to.mutable_data(), from.data(), std::min(to.nbytes(), from.nbytes()));
      }
    }
    return nullptr;
  } catch (const std::exception& failure) {
    return (error = failure.what()).c_str();
  }
}
}
