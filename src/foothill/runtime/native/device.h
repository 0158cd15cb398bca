// What torch asks of a device besides its operators: guard, hooks, generators and profiler stubs.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "allocator.h"

namespace foothill {

std::atomic<bool> observing_streams = false;
std::atomic<bool> tracking = false;                       // whether Python must see the host wait for a default stream
std::array<std::atomic<int64_t>, kMaxDevices> settled{};  // the last epoch at which the host waited, unseen by Python

void record_stream(Block* block, int64_t device, int64_t stream);

void settle(int device) {
  int64_t epoch = now++, known = settled[device];
  while (known < epoch && !settled[device].compare_exchange_weak(known, epoch)) continue;
}

struct Event {
  int64_t recorded_at = 0;
  IValue token;  // what the observer answered when the event was recorded
};

// Streams run in order on the calling thread, so all that is left to do is to tell the observer.
IValue tell_observer(const char* action, int64_t device, int64_t stream, IValue token = {}) {
  std::string_view name = action;
  if (name.starts_with("synchronize")) wait_for_gpu({kNpu, resolve_index(device)});
  bool waits = name.starts_with("synchronize") || name.starts_with("query");
  bool joins_devices = name == "wait_event" && token.isList() && token.toListRef().at(1).toInt() != device;
  if (observing_streams || joins_devices || (tracking && waits))
    return call_hook("stream", {action, device, stream, std::move(token)});
  for (int index = 0; waits && index < device_count; ++index) settle(index);
  return name == "record" ? IValue(std::vector<int64_t>{0, device, stream, now++}) : IValue();  // as streams._pack does
}

void wait_for_devices() { tell_observer("synchronize_devices", -1, -1); }

struct Guard : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kNpu, resolve_index(device.index())}, id);
  }
  static IValue token(void* event) { return event ? static_cast<Event*>(event)->token : IValue(); }

  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kNpu, current_device}; }
  void setDevice(Device device) const override { current_device = resolve_index(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {kNpu, std::exchange(current_device, resolve_index(device.index()))};
  }
  c10::Stream getStream(Device device) const override {
    // Autograd asks this before it queues work for a device. Its own threads would start a second OpenMP team, break
    // fork and abort at exit, so keep the backward pass on the calling thread.
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    return stream(device, current_streams[resolve_index(device.index())]);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    c10::Stream previous = getStream(next.device());
    current_streams[previous.device_index()] = next.id();
    return previous;
  }
  c10::Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream getNewStream(Device device, int priority) const override {
    return stream(device, call_hook("new_stream", {int64_t(resolve_index(device.index())), priority}).toInt());
  }
  void record(void** handle, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag flag) const override {
    if (flag == c10::EventFlag::BACKEND_DEFAULT) wait_for_gpu(on.device());  // the event is timed
    if (!*handle) *handle = new Event;
    *static_cast<Event*>(*handle) = {c10::getTime(), tell_observer("record", on.device_index(), on.id())};
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& on) const override {
    record_stream(find_block(data.get()), on.device_index(), on.id());
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream& on) const override {
    tell_observer("wait_event", on.device_index(), on.id(), token(event));
  }
  bool queryEvent(void* event) const override {
    return tell_observer("query_event", -1, -1, token(event)) != IValue(false);
  }
  bool queryStream(const c10::Stream& on) const override {
    return tell_observer("query_stream", on.device_index(), on.id()) != IValue(false);
  }
  void synchronizeEvent(void* event) const override { tell_observer("synchronize_event", -1, -1, token(event)); }
  void synchronizeStream(const c10::Stream& on) const override {
    tell_observer("synchronize_stream", on.device_index(), on.id());
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    tell_observer("synchronize_device", resolve_index(device), -1);
  }
  // Not marked override: older versions of torch do not ask.
  virtual bool isStreamCapturing(const c10::Stream& on) const {
    IValue answer = tell_observer("is_capturing", on.device_index(), on.id());
    return answer.isBool() && answer.toBool();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    return (static_cast<Event*>(end)->recorded_at - static_cast<Event*>(start)->recorded_at) / 1e6;
  }
};

// As on the card, the state is a seed and an offset, and each random operator advances the offset.
struct Generator : c10::GeneratorImpl {
  std::array<uint64_t, 2> state{c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index) : GeneratorImpl({kNpu, index}, DispatchKeySet(DispatchKey::PrivateUse1)) {}
  uint64_t current_seed() const override { return state[0]; }
  uint64_t get_offset() const override { return state[1]; }
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state[1] = offset;
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state.data(), bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.data(), sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->state = state;
    return copy;
  }
  // The backing's generator for one operator. The CPU's takes 32 bits of seed, which repeat every 2^32 calls.
  at::Generator draw(Device backing) {
    std::lock_guard lock(mutex_);
    uint64_t seed = state[0] + std::exchange(state[1], state[1] + 4) / 4 * 0x9E3779B1;
    if (backing.is_cpu()) return at::detail::createCPUGenerator(seed);
    at::Generator generator = at::globalContext().defaultGenerator(backing).clone();
    generator.set_current_seed(seed);
    return generator;
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  std::array<at::Generator, kMaxDevices> generators;

  Hooks() {
    for (int index : c10::irange(kMaxDevices)) generators[index] = at::make_generator<Generator>(index);
  }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { current_device = resolve_index(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return std::exchange(current_device, resolve_index(index));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generators[resolve_index(index)];
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(resolve_index(index));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    if (Block* block = find_block(data)) return block->pool == kPinnedPool;
    // Beside a GPU, torch's `pin_memory=True` asks CUDA for the memory, whatever the accelerator and the backing are.
    return at::globalContext().isPinnedPtr(data, at::kCUDA);
  }
  Device getDeviceFromPtr(void* data) const override {
    Block* block = find_block(data);
    return {kNpu, block && block->pool < kMaxDevices ? c10::DeviceIndex(block->pool) : current_device};
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    if (bytes == storage.nbytes()) return;
    TORCH_CHECK(storage.resizable() || is_tiled(storage), "Trying to resize storage that is not resizable");
    TORCH_CHECK(!bytes || !is_tiled(storage), "cannot resize a storage in a private format: cast it to a base format");
    c10::DataPtr data = allocate_block(storage.device().index(), bytes, storage.device());
    if (storage.data())
      copy_bytes(data.get(), data.device(), storage.data(), data.device(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
    storage.unsafeGetStorageImpl()->set_allocator(&npu_allocator);
    storage.unsafeGetStorageImpl()->set_resizable(true);
  }
}& hooks = *new Hooks;

// Device time is the host's, since an operator has finished when it returns.
struct ProfilerStubs : torch::profiler::impl::ProfilerStubs {
  using Stub = torch::profiler::impl::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* device, Stub* event, int64_t* host_time) const override {
    if (device) *device = current_device;
    if (host_time) *host_time = c10::getTime();
    *event = std::make_shared<int64_t>(c10::getTime());
  }
  float elapsed(const Stub* start, const Stub* end) const override {
    if (!*start || !*end) return 0;
    return (*static_cast<int64_t*>(end->get()) - *static_cast<int64_t*>(start->get())) / 1e3;
  }
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> action) const override { action(current_device); }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  void synchronize() const override {}
};

}  // namespace foothill
