// The one kernel behind every npu operator, and the plan cache. runtime/plans.py answers the hooks.
#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/DefaultDtype.h>

#include "ordering.h"

namespace foothill {

enum Trait {  // plans.Trait says what each means
  kDirect = 1,
  kMetadataOnly = 2,
  kMixesDevices = 4,
  kComposite = 8,
  kKeyed = 16,
  kKeyedByValues = 32,
  kKeyedByPlace = 64,
  kCustom = 128,
  kWholeOnOneDevice = 256,
  kWaits = 512,
  kWaitsForMask = 1024,
  kPartial = 2048,
  kCopies = 4096,
  kAllocates = 8192,
  kWritesInTraining = 16384,
  kCountedBits = 15,
};
enum Route { kDefault, kTape, kPython, kOnce = 4 };
enum Sign { kHighRank = 60, kChannelsLast, kAlways };  // the lower bits are for types

struct Plan {
  Route route;
  std::shared_ptr<const Program> program;
  uint64_t used_at = 0;
};
thread_local std::shared_ptr<const Program> offered_program;  // by the hook that answers a miss

struct PlanCache {
  static constexpr size_t kCapacity = 8192;
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  std::mutex mutex;
  std::unordered_map<std::string, Plan, Hash, std::equal_to<>> plans;
  std::atomic<int64_t> epoch = 0;  // traits and plans from an earlier one no longer hold
  uint64_t clock = 0;

  std::optional<Plan> find(const Key& key) {
    std::lock_guard lock(mutex);
    auto found = plans.find(key.bytes());
    if (found == plans.end()) return std::nullopt;
    found->second.used_at = ++clock;
    return found->second;
  }
  void insert(const Key& key, Plan plan) {
    std::vector<Plan> evicted;  // freed after the lock is released, since a tensor may need the GIL
    std::lock_guard lock(mutex);
    if (plans.size() >= kCapacity) {
      std::vector<uint64_t> uses;
      for (const auto& [bytes, old] : plans) uses.push_back(old.used_at);
      std::ranges::nth_element(uses, uses.begin() + kCapacity / 4);
      std::erase_if(plans, [&](const auto& old) {
        return old.second.used_at < uses[kCapacity / 4] && (evicted.push_back(old.second), true);
      });
    }
    plan.used_at = ++clock;
    plans.emplace(key.bytes(), std::move(plan));
  }
}& plan_cache = *new PlanCache;

struct Operator {
  std::string name;
  std::atomic<int64_t> epoch = -1;
  std::atomic<uint64_t> described = 0;  // traits, and above them one bit for each argument that it writes

  std::atomic<uint64_t> signs = 0;  // a call that shows one of these goes to the card's rules
  bool called = false;              // by the program

  uint64_t describe() {
    if (int64_t now = plan_cache.epoch; epoch != now) {
      auto answer = call_hook("describe", {name}).toTuple();
      described = answer->elements()[0].toInt(), signs = answer->elements()[1].toInt();
      epoch = now;
    }
    return described;
  }
};

bool is_implicit(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

// torch's own decomposition, or else the autograd kernel that the operator's library gave it.
void run_pieces(const c10::OperatorHandle& op, Stack& stack) {
  if (is_implicit(op)) return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::AutogradCPU), &stack);
}

// One call of an operator, whose arguments are at the top of the stack.
class Call {
 public:
  Call(Operator& op, const c10::OperatorHandle& handle, Stack& stack)
      : op_(op),
        handle_(handle),
        stack_(stack),
        traits_(op.describe()),
        schema_(handle.schema().arguments()),
        first_(stack.size() - schema_.size()) {
    if (traits_ & kWritesInTraining && !arguments()[handle.schema().argumentIndexWithName("training").value()].toBool())
      traits_ &= (1 << kCountedBits) - 1;
    for (size_t index : c10::irange(schema_.size())) scan(stack[first_ + index], index);
    if (device_.is_cpu()) device_ = {kNpu, current_device};
    if (traits_ & kWholeOnOneDevice && !stranger_ && !tiled_) traits_ &= ~uint64_t(kComposite);
  }

  bool needs_gradient() const {
    return std::ranges::any_of(tensors_, [](const Tensor* tensor) {
      return (tensor->requires_grad() && at::GradMode::is_enabled()) || tensor->_fw_grad(0).defined();
    });
  }

  void run() {
    device_ = {kNpu, resolve_index(device_.index())};
    Scoped on_device(current_device, device_.index());
    if (traits_ & kMetadataOnly && !(traits_ & kKeyed)) return by_default();
    if (!(traits_ & kMixesDevices)) check_devices();
    bool tiled = tiled_ && !(traits_ & kMetadataOnly);
    Plan plan =
        is_suspect() || tiled || traits_ & kKeyed ? find_plan(false) : Plan{traits_ & kCustom ? kPython : kDefault};
    if (plan.route == kTape && plan.program->overlaps(tensors_)) plan.route = traits_ & kCustom ? kPython : kDefault;
    bool transparent = traits_ & kMetadataOnly || (traits_ & kComposite && plan.route == kDefault);
    if (transparent || hidden & kFromInterception) return execute(plan);
    std::optional<Use> use;
    if (!(traits_ & kAllocates))
      use.emplace(op_.name.c_str(), device_, manner(), tensors_, [&](size_t at) { return touch(at); });
    if (!intercepting || !ask_python("intercept")) execute(plan);
    if (use) use->finish(c10::ArrayRef<IValue>(stack_).slice(first_));
  }

  // For a composite operator that autograd must see in pieces. The card's rules still see it whole.
  void run_in_pieces() {
    if (is_suspect() || tiled_) find_plan(true);
    decompose();
  }

 private:
  void execute(const Plan& plan) {
    if (plan.route == kPython) return void(ask_python("run"));
    if (!(traits_ & (kMetadataOnly | kMixesDevices | kKeyedByPlace | kComposite)) && at::hasCallbacks())
      name_repointed_inputs();
    if (plan.route == kDefault) return by_default();
    Stack results;
    Run(*plan.program, tensors_).finish(results);
    stack_.resize(first_);
    std::ranges::move(results, std::back_inserter(stack_));
  }

  bool is_suspect() {
    if (hidden & kFromRules) return false;
    op_.called = true;
    return signs_ & op_.signs;
  }

  Use::Manner manner() const {
    bool copies = traits_ & kCopies;
    auto is_mask = [](const Tensor* tensor) {
      return tensor->scalar_type() == at::kBool || (tensor->is_cpu() && tensor->dim());
    };
    bool waits = traits_ & kWaits || (traits_ & kWaitsForMask && std::ranges::any_of(tensors_, is_mask));
    return {waits, copies, copies && arguments().back().toBool()};
  }

  Touch touch(size_t index) const {
    if (traits_ & kPartial) return written_[index] ? kWrites : kReads;
    return written_[index] ? kWritesAll : kReadsAll;
  }

  c10::ArrayRef<IValue> arguments() const { return c10::ArrayRef<IValue>(stack_).slice(first_, schema_.size()); }
  bool writes(size_t index) const { return index + kCountedBits < 64 && traits_ >> (index + kCountedBits) & 1; }

  void scan(const IValue& value, size_t index) {
    if (value.isTensor()) {
      const Tensor& tensor = value.toTensor();
      if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
      tensors_.push_back(&tensor);
      written_.push_back(writes(index));
      signs_ |= uint64_t(1) << int(tensor.scalar_type()) | uint64_t(tensor.dim() > 8) << kHighRank;
      if (tensor.is_privateuseone()) {
        if (device_.is_cpu()) device_ = tensor.device();
        if (tensor.device() != device_) stranger_ = tensor.device();
        tiled_ |= tensor.has_storage() && is_tiled(tensor.storage());
      } else if (!tensor.is_cpu() || writes(index) ||
                 (tensor.dim() && !stack_[first_ + index].isOptionalTensorList())) {
        stranger_ = tensor.device();  // scalars and indices may be on the CPU
      }
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      for (const IValue& item : value.toListRef()) scan(item, index);
    } else if (value.isInt() && op_.signs) {
      if (schema_[index].name() == "dtype") signs_ |= uint64_t(1) << (value.toInt() & 63);
      if (schema_[index].name() == "memory_format")
        signs_ |= uint64_t(value.toInt() >= int(c10::MemoryFormat::ChannelsLast)) << kChannelsLast;
    } else if (value.isDevice()) {
      if (device_.is_cpu() && value.toDevice().type() == kNpu) device_ = value.toDevice();
      if (traits_ & kWholeOnOneDevice && (tensors_.empty() || value.toDevice() != tensors_[0]->device()))
        stranger_ = value.toDevice();
    }
  }

  void check_devices() const {
    TORCH_CHECK(!stranger_, "Expected all tensors to be on the same device, but found at least two devices, ", device_,
                " and ", *stranger_, "! (when checking the arguments of ", op_.name, ")");
  }

  void add_to_key(Key& key, const IValue& value) const {
    bool by_value = traits_ & kKeyedByValues;
    if (value.isTensor() && value.toTensor().defined()) {
      const Tensor& tensor = value.toTensor();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return add_to_key(key, tensor.item());
      key.add_tensor(tensor);
      Block* block = tensor.is_privateuseone() ? block_of(tensor.storage()) : nullptr;
      if (!block || !(traits_ & kKeyedByPlace && at::hasCallbacks()))
        return key.push_back(block && block->tiled ? block->format : -1);
      key.append({-10, tensor.storage_offset(), block->format, block->item_bytes});
      if (block->item_bytes) key.add_sizes(block->base_sizes, block->base_strides);
    } else if (value.isList()) {
      key.append({-2, int64_t(value.toListRef().size())});
      for (const IValue& item : value.toListRef()) add_to_key(key, item);
    } else if (value.isInt()) {
      key.append({-3, value.toInt()});
    } else if (value.isBool()) {
      key.append({-4, value.toBool()});
    } else if (value.isDouble()) {
      key.append({-5, by_value ? std::bit_cast<int64_t>(value.toDouble()) : 0});
    } else if (value.isComplexDouble()) {
      for (double part : {value.toComplexDouble().real(), value.toComplexDouble().imag()})
        key.append({-6, std::bit_cast<int64_t>(part)});
    } else if (value.isString() || value.isDevice()) {
      key.push_back(-7);
      key.add_text(value.isString() ? value.toStringRef() : value.toDevice().str());
    } else {
      key.push_back(value.isNone() || value.isTensor() ? -8 : -9);
    }
  }

  Plan find_plan(bool in_pieces) {
    bool checked = !(hidden & kFromRules);
    Key key;
    key.append({reinterpret_cast<intptr_t>(&op_), plan_cache.epoch, at::get_num_threads(),
                checked | in_pieces << 1 | device_.index() << 2 | int(c10::get_default_dtype_as_scalartype()) << 8});
    for (const IValue& value : arguments()) add_to_key(key, value);
    if (auto plan = plan_cache.find(key)) return std::move(*plan);
    Scoped hide(hidden, int(kFromAll));
    int64_t answer = call_hook("miss", {op_.name, device_, checked, in_pieces}, arguments()).toInt();
    Plan plan{Route(answer & ~kOnce)};
    if (plan.route == kTape) (plan.program = std::move(offered_program))->check(tensors_);
    if (!(answer & kOnce)) plan_cache.insert(key, plan);
    return plan;
  }

  // The hook answers with the operator's results, or with None to let the call go on.
  bool ask_python(const char* hook) {
    Scoped hide(hidden, int(kFromAll));
    IValue answer = call_hook(hook, {op_.name}, arguments());
    if (answer.isNone()) return false;
    stack_.resize(first_);
    const auto& returns = handle_.schema().returns();
    for (size_t index : c10::irange(returns.size())) {
      const IValue& value = answer.toTupleRef().elements().at(index);
      stack_.push_back(value.isNone() && returns[index].type()->kind() == c10::TensorType::Kind ? Tensor() : value);
    }
    return true;
  }

  void decompose() {
    Scoped hide(hidden, hidden | kFromRules);
    if (is_implicit(handle_) || traits_ & kCustom) return run_pieces(handle_, stack_);
    handle_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);  // an explicit composite serves every backend
  }

  void by_default() {
    if (traits_ & kComposite) return decompose();
    if (traits_ & kDirect) {
      if (on_gpu(device_)) grow_storage();
      return handle_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);
    }
    Relabelling relabelling(device_, traits_ >> kCountedBits);
    for (size_t index : c10::irange(schema_.size())) {
      IValue& value = stack_[first_ + index];
      if (value.isGenerator() || (value.isNone() && schema_[index].name() == "generator")) value = draw(value);
      TORCH_CHECK(!value.isBool() || !value.toBool() || schema_[index].name() != "pin_memory",
                  "Only dense CPU tensors can be pinned");
      // Work ends in the order of the calls, whatever the program's streams are, so a GPU's copy must not run on.
      if (on_gpu(device_) && schema_[index].name() == "non_blocking") value = false;
      relabelling.to_backing(value, writes(index));
    }
    {
      Backing backing(device_);
      std::optional<at::RecordFunction> event;
      if (!op_.name.starts_with("aten::empty")) begin_work(event, op_.name, true);
      handle_.redispatchBoxed(keys_of(backing_of(device_)), &stack_);
    }
    relabelling.write_back();
    for (size_t index : c10::irange(first_, stack_.size())) relabelling.to_npu(stack_[index]);
  }

  // The CPU's kernels of these two would grow a storage with memcpy.
  void grow_storage() const {
    bool sets = op_.name == "aten::set_.source_Storage_storage_offset";
    if (!sets && op_.name != "aten::resize_") return;
    auto given = arguments();
    const Tensor& self = given[0].toTensor();
    c10::Storage storage = sets ? given[1].toStorage() : self.storage();
    c10::DimVector sizes = given[sets ? 3 : 1].toDimVector(), strides = sets ? given[4].toDimVector() : sizes;
    int64_t offset = sets ? given[2].toInt() : self.storage_offset();
    if (storage.device_type() != kNpu || offset < 0 || std::ranges::any_of(sizes, [](int64_t n) { return n < 1; }))
      return;
    size_t bytes = sets && !strides.empty()
                       ? at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset)
                       : at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset);
    if (bytes > storage.nbytes()) hooks.resizePrivateUse1Bytes(storage, bytes);
  }

  // The card points its operator at a contiguous part of a storage, with no copy, and so does relabelling.
  void name_repointed_inputs() const {
    for (const Tensor* tensor : tensors_) {
      Block* block = tensor->is_privateuseone() ? block_of(tensor->storage()) : nullptr;
      if (!block || !block->item_bytes || !tensor->is_contiguous() || tensor->sizes() == block->base_sizes) continue;
      if (tensor->dim() && tensor->numel() == c10::multiply_integers(block->base_sizes)) continue;
      RECORD_FUNCTION("contiguous_h_memRepoint", c10::ArrayRef<const IValue>());
    }
  }

  at::Generator draw(const IValue& given) const {
    at::Generator generator = given.isGenerator() ? given.toGenerator() : at::Generator();
    if (!generator.defined()) generator = hooks.generators[device_.index()];
    TORCH_CHECK(generator.device().type() == kNpu, "Expected a 'npu' device type for generator but found '",
                generator.device().type(), "'");
    return generator.get<Generator>()->draw(backing_of(device_));
  }

  Operator& op_;
  const c10::OperatorHandle& handle_;
  Stack& stack_;
  uint64_t traits_;
  const std::vector<c10::Argument>& schema_;
  const size_t first_;
  Tensors tensors_;
  c10::SmallVector<bool, 8> written_;
  uint64_t signs_ = uint64_t(1) << kAlways;
  Device device_ = at::kCPU;
  std::optional<Device> stranger_;
  bool tiled_ = false;
};

auto& operators = *new std::unordered_map<std::string, Operator>;

// Looked up by schema, since a library may be unloaded and another then define the same name.
Operator& operator_of(const c10::OperatorHandle& handle) {
  std::string schema = c10::toString(handle.schema());
  std::lock_guard lock(plan_cache.mutex);
  return operators.try_emplace(schema, c10::toString(handle.operator_name())).first->second;
}

struct Kernel : c10::OperatorKernel {
  std::atomic<Operator*> known = nullptr;

  Call call(const c10::OperatorHandle& handle, Stack& stack) {
    if (!known) known = &operator_of(handle);
    return Call(*known, handle, stack);
  }
};

struct BackendKernel : Kernel {
  void operator()(const c10::OperatorHandle& handle, DispatchKeySet, Stack* stack) { call(handle, *stack).run(); }
};

// Serves the operators of other libraries that have a CPU kernel.
void fallback_kernel(const c10::OperatorHandle& handle, Stack* stack) {
  Call(operator_of(handle), handle, *stack).run();
}

// For an operator with no gradient formula, whose gradient comes from its pieces.
struct AutogradKernel : Kernel {
  void operator()(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack) {
    keys = keys & c10::after_autograd_keyset;
    bool plain = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId() == DispatchKey::PrivateUse1;
    if (!plain && is_implicit(handle)) return run_pieces(handle, *stack);  // tracers and subclasses expect the pieces
    if (Call whole = call(handle, *stack); whole.needs_gradient())
      return plain ? whole.run_in_pieces() : run_pieces(handle, *stack);
    std::optional<at::AutoDispatchBelowAutograd> below;
    if (!is_implicit(handle)) below.emplace();
    handle.redispatchBoxed(keys, stack);
  }
};

}  // namespace foothill
