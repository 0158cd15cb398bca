// A loaded tape, and the loop that replays it. runtime/program.py writes the tuples that these constructors read.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/record_function.h>
#include <omp.h>

#include "relabel.h"

namespace at {
int get_num_threads();
}  // namespace at

namespace foothill {

// The program's own calls are hidden from the card's rules and from interception.
enum Hidden { kFromRules = 1, kFromInterception = 2, kFromAll = 3 };
thread_local int hidden = 0;

struct View {
  size_t slot;
  caffe2::TypeMeta dtype;
  std::vector<int64_t> sizes, strides;
  int64_t byte_offset;

  explicit View(Py py)
      : slot(py[0].integer()),
        dtype(c10::scalarTypeToTypeMeta(py[1].value(c10::ScalarTypeType::get()).toScalarType())),
        sizes(py[2].integers()),
        strides(py[3].integers()),
        byte_offset(py[4].integer()) {}

  bool has_type_of(const Tensor& tensor) const { return tensor.dtype() == dtype && tensor.sizes() == sizes; }
  bool has_layout_of(const Tensor& tensor) const {
    c10::IntArrayRef actual = tensor.strides();
    for (size_t axis : c10::irange(sizes.size())) {
      if (sizes[axis] > 1 && actual[axis] != strides[axis] && tensor.numel()) return false;
    }
    return !tensor.is_conj() && !tensor.is_neg();
  }
};

// The arguments or the results of a call: constants, and holes that views fill.
struct Values {
  struct Hole {
    int64_t position, item;  // the item is -1 outside a list
    View view;
    Device device;
    int64_t input;  // the input that the hole hands back as it is, or -1
  };
  Stack constants;
  std::vector<Hole> holes;

  Values() = default;
  Values(Py py, const std::vector<c10::Argument>* schema) {
    holes = py[1].map([](Py hole) {
      return Hole{hole[0].integer(), hole[1].integer(), View(hole[2]), hole[3].device(), hole[4].integer()};
    });
    constants.resize(py[0].size());
    for (size_t index = 0; schema && index < constants.size(); ++index) {
      const c10::Argument& argument = schema->at(index);
      Py value = py[0][index];
      bool takes_tensor =
          c10::TensorType::get()->isSubtypeOf(*argument.type()) && argument.type()->kind() != c10::AnyType::Kind;
      if (takes_tensor && !value.is_none() && !value.is_tensor()) {
        constants[index] = at::native::wrapped_scalar_tensor(value.value(c10::NumberType::get()).toScalar());
      } else {
        constants[index] = value.value(argument.real_type(), argument.N());
      }
    }
  }
};

struct Step {
  enum Kind { kKernel, kAten, kDerive, kScope } kind;
  std::string name;
  std::vector<int64_t> written, released;  // slots
  // A generated kernel. Each address adds a slot's start to a word.
  void (*entry)(const int64_t* words, int64_t begin, int64_t end, void* scratch) = nullptr;
  std::vector<int64_t> words, address_words, address_slots;
  int64_t tasks = 0, chunk = 0, scratch_bytes = 0;
  // An ATen call.
  std::optional<c10::OperatorHandle> op;
  Values arguments;
  std::vector<std::optional<View>> results;
  // A Derive or a Scope.
  std::vector<Step> steps;
  int64_t source = 0, source_offset = 0, key = 0, target = 0;

  explicit Step(Py py)
      : kind(Kind(py[0].integer())), name(py[1].text()), written(py[2].integers()), released(py[3].integers()) {
    if (kind == kKernel) {
      entry = reinterpret_cast<decltype(entry)>(py[4].integer());
      words = py[5].integers(), address_words = py[6].integers(), address_slots = py[7].integers();
      tasks = py[8].integer(), chunk = py[9].integer(), scratch_bytes = py[10].integer();
    } else if (kind == kAten) {
      op = find_operator(name);
      arguments = Values(py[4], &op->schema().arguments());
      results = py[5].map([](Py view) { return view.is_none() ? std::nullopt : std::optional(View(view)); });
    } else {
      steps = py[4].map([](Py step) { return Step(step); });
      if (kind == kDerive)
        source = py[5].integer(), source_offset = py[6].integer(), key = py[7].integer(), target = py[8].integer();
    }
  }
};

void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> scratch;
  if (bytes > scratch.size() * sizeof(Line)) scratch.resize(bytes / sizeof(Line) + 1);
  return scratch.data();
}

void launch(const Step& step, const int64_t* words) {
  if (step.tasks <= step.chunk || omp_in_parallel() || at::get_num_threads() == 1) {
    if (step.tasks > 0) step.entry(words, 0, step.tasks, thread_scratch(step.scratch_bytes));
    return;
  }
  alignas(64) std::atomic<int64_t> taken = 0;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel
  {
    void* scratch = thread_scratch(step.scratch_bytes);
    int64_t team = omp_get_num_threads();
    for (int64_t run = omp_get_thread_num(); run * step.chunk < step.tasks; run = team + taken++) {
      step.entry(words, run * step.chunk, std::min(step.tasks, (run + 1) * step.chunk), scratch);
    }
  }
}

// Shows device work to a profiler, under a scope that tells it from the host's.
void begin_work(std::optional<at::RecordFunction>& event, const std::string& name, bool by_torch) {
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::STATIC_RUNTIME_OP)) {
    event.emplace(std::move(*callbacks)).before(by_torch ? "torch:" + name : name);
  }
}

using Tensors = c10::SmallVector<const Tensor*, 8>;

enum Touch { kReads = 1, kWrites = 2, kReadsAll = 4, kWritesAll = 8 };  // tape.Touch

struct Program {
  struct Slot {
    enum Kind { kGiven, kArena, kOutput, kLater } kind;  // an input or a constant; ...; a result or a derived slot
    int64_t begin, end;  // the bytes that it covers, from a tensor's or the arena's start
    bool written;
    Device device;
    Tensor constant;
    int touch;
  };
  Device device;
  size_t arena_bytes;
  std::vector<Slot> slots;  // inputs first
  std::vector<View> inputs;
  std::vector<Step> steps;
  Values outputs;
  std::shared_ptr<PyObject> code;  // keeps the kernels loaded

  explicit Program(Py py) : device(py[0].device()), arena_bytes(py[1].integer()), code(hold(py[7])) {
    slots = py[2].map([](Py slot) {
      int touch = slot[3].integer();
      Tensor constant = slot[5].is_none() ? Tensor() : slot[5].tensor();
      int64_t begin = slot[1].integer(), end = slot[2].integer();
      return Slot{Slot::Kind(slot[0].integer()), begin, end, bool(touch & kWrites), slot[4].device(), constant, touch};
    });
    inputs = py[3].map([](Py view) { return View(view); });
    steps = py[4].map([](Py step) { return Step(step); });
    outputs = Values(py[5], py[6].is_none() ? nullptr : &find_operator(py[6].text()).schema().returns());
  }

  void check(const Tensors& given) const {
    TORCH_CHECK_TYPE(given.size() == inputs.size(), "the tape takes ", inputs.size(), " tensors, but got ",
                     given.size());
    for (size_t index : c10::irange(given.size())) {
      const Tensor& tensor = *given[index];
      const View& view = inputs[index];
      TORCH_CHECK((tensor.is_cpu() || tensor.is_privateuseone()) && tensor.has_storage() &&
                      !tensor.key_set().has_any(c10::python_ks),
                  "input ", index, " of the tape must be a plain npu or CPU tensor, not ", tensor.key_set());
      TORCH_CHECK(view.has_type_of(tensor) && view.has_layout_of(tensor), "input ", index, " of the tape must be ",
                  view.dtype, " of shape ", c10::IntArrayRef(view.sizes), " and strides ",
                  c10::IntArrayRef(view.strides), " with no conjugate or negative bit, but is ", tensor.dtype(),
                  " of shape ", tensor.sizes(), " and strides ", tensor.strides());
    }
  }

  // Whether an input that the tape writes shares bytes with another input.
  bool overlaps(const Tensors& given) const {
    auto start = [&](size_t index) {
      const Tensor& tensor = *given[index];
      return reinterpret_cast<intptr_t>(tensor.storage().data()) + tensor.storage_offset() * int64_t(tensor.itemsize());
    };
    for (size_t one : c10::irange(given.size())) {
      for (size_t other = 0; slots[one].written && other < given.size(); ++other) {
        if (one != other && start(one) + slots[one].begin < start(other) + slots[other].end &&
            start(other) + slots[other].begin < start(one) + slots[one].end)
          return true;
      }
    }
    return false;
  }
};

// One replay. It owns all the state, so several threads can replay a program at once.
class Run {
 public:
  Run(const Program& program, const Tensors& inputs) : program_(program), inputs_(inputs), live_(program.slots.size()) {
    if (program.arena_bytes) arena_ = new_storage(program.arena_bytes, program.device);
    for (size_t index : c10::irange(live_.size())) {
      const Program::Slot& slot = program.slots[index];
      if (slot.kind == Program::Slot::kGiven) {
        bind(index, index < inputs.size() ? *inputs[index] : slot.constant);
      } else if (slot.kind == Program::Slot::kOutput) {
        own(index, new_storage(slot.end, is_near(slot.device) ? slot.device : program.device), 0);
      } else if (slot.kind == Program::Slot::kArena) {
        live_[index] = {arena_ ? static_cast<char*>(arena_.mutable_data()) + slot.begin : nullptr, &arena_};
      }
    }
  }

  // Runs the steps and appends the outputs to `stack`.
  void finish(Stack& stack, Signals* signals = nullptr) {
    signals_ = signals;
    run(program_.steps);
    for (auto& [index, home] : visitors_) {
      const Program::Slot& slot = program_.slots[index];
      if (slot.written) carry(home, live_[index], slot), mark_written(*home.storage);
      live_[index] = home;
    }
    fill(program_.outputs, stack, [&](const Values::Hole& hole) {
      if (hole.input >= 0) return *inputs_[hole.input];
      Live& live = live_[hole.view.slot];
      if (live.owned && live.owned.device() != hole.device) {
        own(hole.view.slot, adopt(live.owned, hole.device), offset_in_storage(live));
      }
      Tensor output = tensor(hole.view, live.storage->device());
      if (live.owned) describe_if_new(output);
      return output;
    });
  }

 private:
  struct Live {
    char* data = nullptr;
    const c10::Storage* storage = nullptr;
    c10::Storage owned;
  };

  static int64_t offset_in_storage(const Live& live) {
    return live.data - static_cast<const char*>(live.storage->data());
  }

  void own(size_t slot, c10::Storage storage, int64_t byte_offset) {
    live_[slot] = {static_cast<char*>(storage.mutable_data()) + byte_offset, &live_[slot].owned, std::move(storage)};
  }

  void bind(size_t index, const Tensor& tensor) {
    const Program::Slot& slot = program_.slots[index];
    const c10::Storage& storage = tensor.storage();
    auto* data = static_cast<char*>(slot.written ? storage.mutable_data() : const_cast<void*>(storage.data()));
    int64_t offset = tensor.storage_offset() * tensor.itemsize();
    TORCH_CHECK(
        slot.begin == slot.end || (data && offset + slot.begin >= 0 && offset + slot.end <= int64_t(storage.nbytes())),
        "tensor ", index, " of the tape needs ", offset + slot.end, " bytes, but its storage has ",
        data ? storage.nbytes() : 0, ": it was freed or resized");
    live_[index] = {data + offset, &storage};
    if (is_near(storage.device())) return;
    // The steps work on a copy, which is aligned as its first byte is.
    visitors_.emplace_back(index, live_[index]);
    int64_t first = slot.begin & ~int64_t(63);
    own(index, new_storage(slot.end - first, program_.device), -first);
    carry(live_[index], visitors_.back().second, slot);
  }

  bool is_near(Device label) const { return backing_of(label) == backing_of(program_.device); }

  static void carry(const Live& to, const Live& from, const Program::Slot& slot) {
    copy_bytes(to.data + slot.begin, to.storage->device(), from.data + slot.begin, from.storage->device(),
               slot.end - slot.begin);
  }

  Tensor tensor(const View& view, Device label) {
    const Live& live = live_[view.slot];
    const Program::Slot& slot = program_.slots[view.slot];
    if (!*live.storage) return make_tensor(new_storage(0, label), view.dtype, view.sizes, view.strides, 0);
    int64_t offset = offset_in_storage(live) + view.byte_offset, item = view.dtype.itemsize();
    if (slot.kind != Program::Slot::kArena && live.storage->device() == label && offset % item == 0) {
      return make_tensor(*live.storage, view.dtype, view.sizes, view.strides, offset / item);
    }
    int64_t end = slot.kind == Program::Slot::kArena ? slot.end - slot.begin : slot.end;
    size_t bytes = std::max<int64_t>(0, end - view.byte_offset);
    return make_tensor(alias_storage(*live.storage, live.data + view.byte_offset, bytes, label, false), view.dtype,
                       view.sizes, view.strides, 0);
  }

  template <class Make>
  void fill(const Values& values, Stack& stack, Make make) {
    size_t first = stack.size();
    stack.insert(stack.end(), values.constants.begin(), values.constants.end());
    for (const Values::Hole& hole : values.holes) {
      IValue& place = stack[first + hole.position];
      if (hole.item < 0) {
        place = make(hole);
        continue;
      }
      if (place.isSameIdentity(values.constants[hole.position])) place = place.toList().copy();
      place.toList().set(hole.item, make(hole));
    }
  }

  void run(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      if (signals_) signals_->handle();
      std::optional<at::RecordFunction> event;
      if (step.kind != Step::kDerive) begin_work(event, step.name, step.kind == Step::kAten);
      if (step.kind == Step::kKernel) {
        c10::SmallVector<int64_t, 48> words(step.words.begin(), step.words.end());
        for (size_t index : c10::irange(step.address_words.size())) {
          words[step.address_words[index]] += reinterpret_cast<intptr_t>(live_[step.address_slots[index]].data);
        }
        launch(step, words.data());
      } else if (step.kind == Step::kAten) {
        call(step);
      } else {
        step.kind == Step::kDerive ? derive(step) : run(step.steps);
      }
      for (int64_t slot : step.written) mark_written(*live_[slot].storage);
      for (int64_t slot : step.released) live_[slot].owned = {};
    }
  }

  void call(const Step& step) {
    Backing backing(program_.device);
    Scoped hide(hidden, int(kFromAll));
    Stack stack;
    fill(step.arguments, stack, [&](const Values::Hole& hole) { return tensor(hole.view, hole.device); });
    for (int64_t slot : step.written) mark_written(*live_[slot].storage);  // it may raise half-way
    step.op->callBoxed(stack);
    size_t count = 0;
    auto keep = [&](const IValue& value) {
      if (count < step.results.size() && step.results[count]) keep_result(step, *step.results[count], value.toTensor());
      ++count;
    };
    for (const IValue& value : stack) {
      if (value.isTensor()) keep(value);
      if (value.isTensorList()) std::ranges::for_each(value.toListRef(), keep);
    }
    TORCH_CHECK(count == step.results.size(), step.name, " returned ", count, " tensors, but the tape expects ",
                step.results.size());
  }

  void keep_result(const Step& step, const View& view, const Tensor& result) {
    TORCH_CHECK(result.defined(), step.name, " returned no tensor where the tape expects one");
    TORCH_CHECK(view.has_type_of(result), step.name, " returned ", result.dtype(), " of shape ", result.sizes(),
                ", but the tape expects ", view.dtype, " of shape ", c10::IntArrayRef(view.sizes));
    const Program::Slot& slot = program_.slots[view.slot];
    if (slot.kind == Program::Slot::kLater) {
      // A result that views an argument would change when the tape next writes that memory.
      const c10::Storage& storage = result.storage();
      int64_t offset = result.storage_offset() * result.itemsize() - view.byte_offset;
      if (view.has_layout_of(result) && storage.use_count() == 1 && !is_alias(storage) && !is_tiled(storage) &&
          offset >= 0 && offset + slot.end <= int64_t(storage.nbytes()) && !result._is_zerotensor() &&
          is_near(storage.device())) {
        return own(view.slot, storage, offset);
      }
      own(view.slot, new_storage(slot.end, program_.device), 0);
    }
    if (result.nbytes() < (1 << 16) && view.has_layout_of(result) && result.is_non_overlapping_and_dense() &&
        !result._is_zerotensor() && !is_tiled(result.storage())) {
      const Live& live = live_[view.slot];
      return copy_bytes(live.data + view.byte_offset, live.storage->device(), result.const_data_ptr(), result.device(),
                        result.nbytes());
    }
    Tensor place = tensor(view, is_near(result.device()) ? result.device() : program_.device), source = result;
    for (size_t axis : c10::irange(view.sizes.size())) {
      if (view.strides[axis] == 0 && view.sizes[axis] > 1)
        place = place.slice(axis, 0, 1), source = source.slice(axis, 0, 1);
    }
    place.copy_(source);
  }

  void derive(const Step& step) {
    const Live& source = live_[step.source];
    bool counted = program_.slots[step.source].kind == Program::Slot::kGiven && source.storage->device_type() == kNpu;
    Block* block = counted ? block_of(*source.storage) : nullptr;
    std::pair key{step.key, block ? offset_in_storage(source) + step.source_offset : 0};
    int64_t writes = block ? block->writes.load() : 0;
    if (block) {
      std::lock_guard lock(heap.mutex);
      if (auto kept = block->derived.find(key); kept != block->derived.end()) return own(step.target, kept->second, 0);
    }
    own(step.target, new_storage(program_.slots[step.target].end, program_.device), 0);
    run(step.steps);
    if (!block) return;
    if (Block* made = block_of(live_[step.target].owned)) made->is_derived = true;
    std::lock_guard lock(heap.mutex);
    block->has_derived = true;
    if (block->writes == writes) block->derived.emplace(key, live_[step.target].owned);
  }

  const Program& program_;
  const Tensors& inputs_;
  Signals* signals_ = nullptr;
  c10::Storage arena_;
  c10::SmallVector<Live, 12> live_;
  std::vector<std::pair<size_t, Live>> visitors_;  // given slots that lie in another memory than the tape's
};

// What a plan depends on, as words.
struct Key : c10::SmallVector<int64_t, 64> {
  void add_text(std::string_view text) {
    push_back(text.size());
    append(text.begin(), text.end());
  }
  void add_sizes(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    push_back(sizes.size());
    append(sizes.begin(), sizes.end());
    append(strides.begin(), strides.end());
  }
  void add_tensor(const Tensor& tensor) {
    push_back(int(tensor.scalar_type()) | int(tensor.device().type()) << 8 | uint8_t(tensor.device().index()) << 16 |
              tensor.is_conj() << 24 | tensor.is_neg() << 25 | tensor._is_zerotensor() << 26 | 1 << 27);
    add_sizes(tensor.sizes(), tensor.strides());
  }
  std::string_view bytes() const { return {reinterpret_cast<const char*>(data()), size() * sizeof(int64_t)}; }
};

}  // namespace foothill
