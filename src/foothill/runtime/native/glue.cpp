// The functions that Python calls. The glue is one translation unit, so that torch's headers are parsed once.
#define AT_PER_OPERATOR_HEADERS

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <pthread.h>

#include "autocast.h"
#include "dispatch.h"

namespace foothill {

struct Arguments {
  PyObject* const* items;
  ssize_t count;

  Py operator[](ssize_t index) const {
    TORCH_CHECK_TYPE(index < count, "missing argument ", index);
    return {items[index]};
  }
};

using SharedProgram = std::shared_ptr<const Program>;
SharedProgram& program_of(Py capsule) {
  return *static_cast<SharedProgram*>(checked(PyCapsule_GetPointer(capsule.object, "program")));
}

PyObject* load(PyObject*, PyObject* const* args, ssize_t count) {
  return builtin([&] {
    auto* program = new SharedProgram(std::make_shared<Program>(Arguments{args, count}[0]));
    return PyCapsule_New(program, "program", [](PyObject* capsule) {
      delete static_cast<SharedProgram*>(PyCapsule_GetPointer(capsule, "program"));
    });
  });
}

// `self` is a program and the Python function, or None, that takes the calls which need more than a replay.
PyObject* replay(PyObject* self, PyObject* const* args, ssize_t count) {
  return builtin([&] {
    const Program& program = *program_of(Py{self}[0]);
    Tensors inputs;
    for (ssize_t index = 0; index < count; ++index) inputs.push_back(&Py{args[index]}.tensor());
    program.check(inputs);
    if (Py divert = Py{self}[1]; !divert.is_none()) {
      bool tiled = std::ranges::any_of(inputs, [](const Tensor* input) { return is_tiled(input->storage()); });
      if (tiled || (intercepting && !(hidden & kFromInterception)) || program.overlaps(inputs)) {
        return PyObject_Vectorcall(divert.object, args, count, nullptr);
      }
    }
    Stack outputs;
    without_gil([&] {
      std::optional<Use> use;
      if (!program.device.is_cpu() && !(hidden & kFromInterception)) {
        auto is_upload = [](const Tensor* input) { return input->is_cpu() && input->dim(); };
        auto is_download = [](const auto& slot) { return slot.kind == slot.kOutput && slot.device.is_cpu(); };
        bool waits = std::ranges::any_of(inputs, is_upload) || std::ranges::any_of(program.slots, is_download);
        use.emplace("a compiled kernel", program.device, Use::Manner{.waits = waits}, inputs,
                    [&](size_t at) { return program.slots[at].touch; });
      }
      Signals signals;
      Run(program, inputs).finish(outputs, &signals);
      if (use) use->finish(outputs);
    });
    for (size_t index : c10::irange(inputs.size())) {
      if (program.slots[index].written && !inputs[index]->is_inference())
        inputs[index]->unsafeGetTensorImpl()->bump_version();
    }
    PyObject* tuple = checked(PyTuple_New(outputs.size()));
    for (size_t index : c10::irange(outputs.size()))
      PyTuple_SetItem(tuple, index, THPVariable_Wrap(outputs[index].toTensor()));
    return tuple;
  });
}

// `self` is a dict from keys to functions of the tensors, and the Python function that takes a key that it lacks.
PyObject* select(PyObject* self, PyObject* const* args, ssize_t count) {
  return builtin([&] {
    Key key;
    c10::SmallVector<PyObject*, 16> tensors, others;
    for (ssize_t index = 0; index < count; ++index) {
      Py argument{args[index]};
      if (argument.is_tensor()) {
        key.add_tensor(argument.tensor());
        tensors.push_back(argument.object);
      } else if (argument.type() == &PyFloat_Type) {  // by its bits, for the sake of -0.0 and NaN
        key.append({-1, std::bit_cast<int64_t>(PyFloat_AsDouble(argument.object))});
      } else {
        key.append({-2, reinterpret_cast<intptr_t>(argument.type())});
        others.push_back(argument.object);
      }
    }
    using Owned = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;
    Owned whole(checked(PyTuple_New(others.size() + 1)), Py_DecRef);
    PyTuple_SetItem(whole.get(), 0, PyBytes_FromStringAndSize(key.bytes().data(), key.bytes().size()));
    for (size_t index : c10::irange(others.size()))
      Py_IncRef(others[index]), PyTuple_SetItem(whole.get(), index + 1, others[index]);
    PyObject* found = checked(PyDict_GetItemWithError(Py{self}[0].object, whole.get()));
    Py_IncRef(found);  // another thread may evict it while it runs
    if (!found) {
      others.assign({whole.get()});
      others.append(args, args + count);
      found = checked(PyObject_Vectorcall(Py{self}[1].object, others.data(), others.size(), nullptr));
    }
    return PyObject_Vectorcall(Owned(found, Py_DecRef).get(), tensors.data(), tensors.size(), nullptr);
  });
}

// A builtin function of the tuple that it is given.
template <auto function>
PyObject* bind(PyObject*, PyObject* const* args, ssize_t count) {
  static PyMethodDef method{"replay", function};
  return builtin([&] { return PyCFunction_NewEx(&method, Arguments{args, count}[0].object, nullptr); });
}

template <class Functor, class... Options>
void register_kernel(const std::string& name, DispatchKey key, Options... options) {
  auto kernel = c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Functor>(options...)));
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(  // kept for the life of the process
      find_operator(name).operator_name(), key, std::move(kernel), std::nullopt, nullptr, "foothill"));
}

void register_device() {
  auto& dispatcher = c10::Dispatcher::singleton();
  c10::SetAllocator(kNpu, &npu_allocator);
  at::setHostAllocator(kNpu, &pinned_allocator);
  c10::impl::registerDeviceGuard(kNpu, new Guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  torch::profiler::impl::registerPrivateUse1Methods(new ProfilerStubs);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(at::native::_fused_sdp_choice_cpp);
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(
      DispatchKey::PrivateUse1, c10::KernelFunction::makeFromBoxedFunction<fallback_kernel>(), "foothill"));
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(DispatchKey::AutocastPrivateUse1,
                                                              c10::KernelFunction::makeFallthrough(), "foothill"));
}

// Whether an operator that torch builds from others can run whole under the backing's labels: it computes a tensor, and
// neither picks a device, draws random numbers nor returns a view.
bool computes_values(const c10::OperatorHandle& op) {
  auto is_view = [](const c10::Argument& item) { return item.alias_info() && !item.alias_info()->isWrite(); };
  auto is_device = [](const c10::Argument& item) { return item.name() == "device"; };
  const auto& schema = op.schema();
  return !schema.returns().empty() && schema.returns()[0].type()->kind() == c10::TensorType::Kind &&
         std::ranges::none_of(schema.arguments(), is_view) && std::ranges::none_of(schema.arguments(), is_device) &&
         !op.hasTag(at::Tag::nondeterministic_seeded) && !op.hasTag(at::Tag::inplace_view);
}

Block* npu_block(Py tensor) {
  return tensor.tensor().is_privateuseone() ? block_of(tensor.tensor().storage()) : nullptr;
}

template <class Body>
void define(PyObject* scope, const char* name, Body) {
  static PyMethodDef method{name, [](PyObject*, PyObject* const* args, ssize_t count) {
                              return builtin([&] {
                                IValue result;
                                if constexpr (std::is_void_v<std::invoke_result_t<Body, Arguments>>)
                                  Body()({args, count});
                                else
                                  result = Body()({args, count});
                                return torch::jit::toPyObject(std::move(result)).pointer;
                              });
                            }};
  PyDict_SetItemString(scope, name, PyCFunction_NewEx(&method, nullptr, nullptr));
}

}  // namespace foothill

extern "C" __attribute__((visibility("default"))) void foothill_define(PyObject* scope, size_t header_bytes) {
  using namespace foothill;
  object_header_bytes = header_bytes;
  c10::SetCPUAllocator(&cpu_allocator);
  let_daemon_threads_wait_at_exit();
  // A child would wait for ever on OpenMP's threads, or on a lock that another thread held.
  auto unlock = [] { heap.mutex.unlock(), plan_cache.mutex.unlock(); };
  pthread_atfork([] { omp_pause_resource_all(omp_pause_soft), plan_cache.mutex.lock(), heap.mutex.lock(); }, unlock,
                 unlock);

  static PyMethodDef methods[] = {
      {"load", load}, {"bind_replay", bind<replay>}, {"bind_select", bind<foothill::select>}};
  for (auto& method : methods) PyDict_SetItemString(scope, method.name, PyCFunction_NewEx(&method, nullptr, nullptr));

  define(scope, "tensor_address",
         [](Arguments a) { return reinterpret_cast<int64_t>(a[0].tensor().unsafeGetTensorImpl()); });
  define(scope, "scalar_type", [](Arguments a) { return a[0].value(c10::ScalarTypeType::get()); });
  define(scope, "owners",
         [](Arguments a) { return int64_t(a[0].value(c10::AnyType::get()).toObject()->getSlot(0).use_count()); });
  define(scope, "register_device", [](Arguments) { register_device(); });
  define(scope, "register_backend",
         [](Arguments a) { register_kernel<BackendKernel>(a[0].text(), DispatchKey::PrivateUse1); });
  define(scope, "register_autograd",
         [](Arguments a) { register_kernel<AutogradKernel>(a[0].text(), DispatchKey::AutogradPrivateUse1); });
  define(scope, "register_autocast", [](Arguments a) {
    register_kernel<AutocastKernel>(a[0].text(), DispatchKey::AutocastPrivateUse1, a[1].integer());
  });
  define(scope, "computes_values", [](Arguments a) { return computes_values(find_operator(a[0].text())); });

  define(scope, "device_count", [](Arguments) { return int64_t(device_count); });
  define(scope, "set_device_count",
         [](Arguments a) { device_count = std::clamp<int64_t>(a[0].integer(), 0, kMaxDevices); });
  define(scope, "set_backing", [](Arguments a) {
    backing_type = a[1].device().type(), gpu_indices.at(a[0].integer()) = a[1].device().index();
  });
  define(scope, "backing_of", [](Arguments a) { return backing_of(a[0].device()); });
  define(scope, "current_device", [](Arguments) { return int64_t(current_device); });
  define(scope, "set_device", [](Arguments a) { current_device = resolve_index(a[0].device().index()); });
  define(scope, "current_stream", [](Arguments a) { return current_streams[resolve_index(a[0].device().index())]; });
  define(scope, "set_stream",
         [](Arguments a) { current_streams[resolve_index(a[0].device().index())] = a[1].integer(); });
  define(scope, "observe_streams", [](Arguments a) { observing_streams = a[0].integer(); });
  define(scope, "track", [](Arguments a) { tracking = a[0].integer(); });
  define(scope, "now", [](Arguments) { return now.load(); });
  define(scope, "close_epoch", [](Arguments) { return now++; });
  define(scope, "settled", [](Arguments a) { return settled.at(a[0].integer()).load(); });
  define(scope, "born", [](Arguments a) { return npu_block(a[0]) ? IValue(npu_block(a[0])->born) : IValue(); });
  define(scope, "keep_from_streams", [](Arguments a) {
    if (Block* block = npu_block(a[0])) block->home = kNoStream;
  });
  define(scope, "note_lines",
         [](Arguments a) { Line::calls_to_note = a[0].integer(), Line::calls_after_side_work = a[1].integer(); });
  define(scope, "record_stream", [](Arguments a) { record_stream(npu_block(a[0]), a[1].integer(), a[2].integer()); });
  define(scope, "follow", [](Arguments a) {
    std::lock_guard lock(heap.mutex);
    followed[{a[0].integer(), a[1].integer()}] = a[2].integer();
  });
  define(scope, "use", [](Arguments a) {
    static auto& names = *new std::unordered_set<std::string>;
    Device device(kNpu, resolve_index(a[1].integer()));
    Scoped on_stream(current_streams[device.index()], a[2].integer());
    auto tensors = a[4].map([](Py tensor) { return &tensor.tensor(); });
    Use(names.insert(a[0].text()).first->c_str(), device, {.issued = a[3].integer()},
        Tensors(tensors.begin(), tensors.end()), [&](size_t at) { return int(a[5][at].integer()); })
        .finish({});
  });
  define(scope, "take_called", [](Arguments) {
    std::vector<std::string> names;
    std::lock_guard lock(plan_cache.mutex);
    for (auto& [schema, op] : operators)
      if (std::exchange(op.called, false)) names.push_back(op.name);
    return names;
  });
  define(scope, "default_generator", [](Arguments a) { return hooks.generators.at(a[0].integer()); });
  define(scope, "set_memory", [](Arguments a) {
    Pool& pool = heap.pools.at(a[0].integer());
    pool.total = a[1].integer(), pool.limit = a[2].integer();
  });

  define(scope, "pinned_stats", [](Arguments) {
    c10::List<c10::List<int64_t>> rows;
    std::lock_guard lock(heap.mutex);
    auto& all = heap.pools[kPinnedPool].stats;
    for (auto& stat : {all.segment[0], all.reserved_bytes[0], all.allocation[0], all.allocated_bytes[0]}) {
      rows.push_back({stat.current, stat.peak, stat.allocated, stat.freed});
    }
    return rows;
  });
  define(scope, "reset_pinned_stats", [](Arguments a) {
    visit_stats(kPinnedPool,
                [peak = a[0].integer()](auto&, auto& stat) { peak ? stat.reset_peak() : stat.reset_accumulated(); });
  });
  define(scope, "blocks", [](Arguments) {
    c10::List<c10::List<int64_t>> rows;
    std::lock_guard lock(heap.mutex);
    for (auto [data, block] : heap.blocks) {
      rows.push_back({block->pool, reinterpret_cast<int64_t>(data), int64_t(block->size), int64_t(block->requested),
                      int64_t(block->requested ? Block::counted(block->requested) : 0)});
    }
    return rows;
  });

  define(scope, "offer", [](Arguments a) { offered_program = program_of(a[0]); });
  define(scope, "plan_count",
         [](Arguments) { return int64_t((std::lock_guard(plan_cache.mutex), plan_cache.plans.size())); });
  define(scope, "forget_plans", [](Arguments) {
    decltype(plan_cache.plans) forgotten;
    std::lock_guard lock(plan_cache.mutex);
    ++plan_cache.epoch;
    forgotten.swap(plan_cache.plans);
  });
  define(scope, "intercept", [](Arguments a) { intercepting = a[0].integer(); });
  define(scope, "exchange_hidden", [](Arguments a) { return int64_t(std::exchange(hidden, a[0].integer())); });
  define(scope, "overlaps", [](Arguments a) {
    auto inputs = a[1].map([](Py input) { return &input.tensor(); });
    Tensors tensors(inputs.begin(), inputs.end());
    program_of(a[0])->check(tensors);
    return program_of(a[0])->overlaps(tensors);
  });

  define(scope, "alias", [](Arguments a) {
    const c10::Storage& storage = a[0].tensor().storage();
    TORCH_CHECK(backing_of(storage.device()) == backing_of(a[1].device()), storage.device(), " and ", a[1].device(),
                " do not share their memory");
    return with_storage(a[0].tensor(), alias_storage(storage, storage.data(), storage.nbytes(), a[1].device(), false));
  });
  define(scope, "addresses", [](Arguments a) {
    auto address = [](Py tensor) { return IValue(reinterpret_cast<int64_t>(tensor.tensor().const_data_ptr())); };
    return c10::ivalue::Tuple::create(a[0].map(address));
  });
  define(scope, "with_storage", [](Arguments a) { return with_storage(a[0].tensor(), a[1].tensor().storage()); });
  define(scope, "bytes_of", [](Arguments a) {
    const c10::Storage& storage = a[0].tensor().storage();
    return make_tensor(storage, caffe2::TypeMeta::Make<uint8_t>(), int64_t(storage.nbytes()), 1, 0);
  });
  define(scope, "profiling", [](Arguments) { return at::hasCallbacks(); });
  define(scope, "writes",
         [](Arguments a) { return npu_block(a[0]) ? IValue(npu_block(a[0])->writes.load()) : IValue(); });
  define(scope, "mark_written", [](Arguments a) { mark_written(a[0].tensor().storage()); });
  define(scope, "record", [](Arguments a) -> IValue {
    Block* block = npu_block(a[0]);
    if (!block || !block->item_bytes) return {};
    return c10::ivalue::Tuple::create({block->format, block->tiled, block->item_bytes,
                                       c10::IntArrayRef(block->base_sizes).vec(),
                                       c10::IntArrayRef(block->base_strides).vec()});
  });
  define(scope, "set_record", [](Arguments a) {
    Block* block = npu_block(a[0]);
    if (!block) return;
    block->format = a[1].integer(), block->tiled = a[2].integer(), block->item_bytes = a[3].integer();
    block->base_sizes = c10::IntArrayRef(a[4].integers()), block->base_strides = c10::IntArrayRef(a[5].integers());
    // `set_` would grow it as plain bytes, and so lose the format.
    if (block->tiled) a[0].tensor().storage().unsafeGetStorageImpl()->set_resizable(false);
  });
  define(scope, "swap_memory", [](Arguments a) {
    const c10::Storage &one = a[0].tensor().storage(), &other = a[1].tensor().storage();
    size_t bytes = one.nbytes();
    other.set_data_ptr_noswap(one.set_data_ptr(std::move(other.mutable_data_ptr())));
    one.set_nbytes(other.nbytes()), other.set_nbytes(bytes);
    for (auto* storage : {&one, &other})
      storage->unsafeGetStorageImpl()->set_resizable(storage->allocator() && !is_tiled(*storage));
  });
}
