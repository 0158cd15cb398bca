// Keeps each block's latest accesses. Python runs only when one stream meets an access of another that it is not yet
// known to follow: device/races.py then decides whether that is a race.
#pragma once

#include "program.h"

extern "C" {
PyObject* PyEval_GetFrame();
PyObject* PyFrame_GetBack(PyObject*);
PyObject* PyFrame_GetCode(PyObject*);
int PyFrame_GetLasti(PyObject*);
}

namespace foothill {

std::atomic<bool> intercepting = false;

// The calling Python line, as numbers from card/lines.py: the innermost line in a library, and the user's.
struct Line {
  static inline std::atomic<int64_t> calls_to_note = 0, calls_after_side_work = 0;
  int32_t library = 0, user = 0;

  void find() {
    struct Site {
      PyObject* code;  // owned, so that no other takes its address
      int32_t instruction, number;  // 0 is plumbing, and a library's lines are negative
    };
    static Site cache[1 << 14];  // the GIL guards it
    HoldingGil gil;
    // The frames and their code outlive this call, since they are running.
    for (PyObject* frame = PyEval_GetFrame(); frame && !user; Py_DecRef(frame = PyFrame_GetBack(frame))) {
      Site here{PyFrame_GetCode(frame), PyFrame_GetLasti(frame)};
      Site& site = cache[(reinterpret_cast<size_t>(here.code) / 16 + here.instruction) % (1 << 14)];
      if (site.code != here.code || site.instruction != here.instruction) {
        here.number = call_hook("line_number", {Py{frame}.value(c10::PyObjectType::get())}).toInt();
        std::swap(site, here);
      }
      if (site.number > 0 || !library) (site.number > 0 ? user : library) = site.number;
      Py_DecRef(here.code);
    }
  }
};

struct Access {  // races._Access says what each means
  int stream;
  bool writes, partial;
  int64_t epoch, capture;
  const char* name;
  Line line;
  c10::SmallVector<int64_t, 6> region;

  IValue boxed() const {
    return c10::ivalue::Tuple::create(
        {stream, writes, partial, epoch, capture, name, line.library, line.user, c10::IntArrayRef(region).vec()});
  }
};

// The heap's lock guards all of these.
struct History {
  static constexpr size_t kMostAccesses = 32, kMostFreed = 256;  // to drop one can hide a race, but not invent one
  std::vector<Access> accesses;
  std::vector<int> recorded;  // the streams that were given to record_stream
};
// For a stream and another, the last epoch of the other that Python has said the first follows.
auto& followed = *new std::map<std::pair<int, int>, int64_t>;
// Freed memory that another stream was using, by its own stream, its size and that other stream: when, and the use.
auto& freed = *new std::map<std::tuple<int, size_t, int>, std::pair<int64_t, Access>>;

int stream_key(int64_t device, int64_t stream) { return stream * kMaxDevices + device; }
bool follows(int stream, const Access& old) {
  return old.stream == stream || followed[{stream, old.stream}] >= old.epoch;
}

void retire_history(Block& block) {
  auto& [accesses, recorded] = *block.history;
  int home = stream_key(block.pool, block.home);
  for (const Access& old : accesses) {
    if (block.pool >= kMaxDevices || block.home == kNoStream || old.capture) continue;
    if (follows(home, old) || std::ranges::count(recorded, old.stream)) continue;
    auto& latest = freed[{home, (block.requested + 511) / 512, old.stream}];
    if (old.epoch >= latest.second.epoch) latest = {now, old};
    if (freed.size() > History::kMostFreed)
      freed.erase(std::ranges::min_element(freed, {}, [](const auto& entry) { return entry.second.first; }));
  }
  accesses.clear(), recorded.clear();
}

History& history_of(Block& block) {
  if (!block.history) block.history = std::make_shared<History>();
  return *block.history;
}

void record_stream(Block* block, int64_t device, int64_t stream) {
  if (!block) return;
  std::lock_guard lock(heap.mutex);
  auto& recorded = history_of(*block).recorded;
  if (!std::ranges::count(recorded, stream_key(device, stream))) recorded.push_back(stream_key(device, stream));
}

// The tensors of one call that does work on the device.
class Use {
 public:
  struct Manner {
    bool waits = false;  // the host waits for the stream
    bool copies = false, non_blocking = false;
    int64_t issued = 0;  // the epoch of work that was held back
  };

  // `name` must outlive the blocks.
  template <class TouchOf>
  Use(const char* name, Device device, Manner manner, const Tensors& tensors, TouchOf touch_of)
      : name_(name), device_(device.index()), stream_(current_streams[device_]), manner_(manner) {
    if (intercepting && (capture_ = call_hook("capture_number", {int64_t(device_), stream_}).toInt()) < 0) return;
    if (stream_ && Line::calls_to_note < Line::calls_after_side_work)
      Line::calls_to_note = Line::calls_after_side_work.load();
    if (Line::calls_to_note > 0) Line::calls_to_note -= !stream_, line_.find();
    for (size_t index : c10::irange(tensors.size())) {
      const Tensor& tensor = *tensors[index];
      if (manner.copies && tensor.device() != device)
        (!tensor.is_cpu() || (manner.non_blocking && is_pinned(tensor)) ? in_python_ : manner_.waits) = true;
      int touch = !tensor.is_cpu() || manner.copies ? touch_of(index) : 0;
      if (touch & (kWrites | kWritesAll)) enter(tensor, true, !(touch & kWritesAll), 0);
      if (!(touch & kWritesAll) && (touch & kReadsAll || touch == kReads)) enter(tensor, false, touch == kReads, 0);
    }
    in_python_ |= manner_.waits && (stream_ || tracking);
    if (manner.copies && in_python_)
      for (const Tensor* tensor : tensors) copied_.push_back(*tensor);
  }

  void finish(c10::ArrayRef<IValue> results) {
    if (capture_ < 0) return;
    for (const IValue& result : results) add_result(result);
    if (in_python_ || !met_.empty()) {
      Scoped hide(hidden, int(kFromAll));
      call_hook("used", {int64_t(device_), manner_.waits, copied_}, met_);
    } else if (manner_.waits) {
      settle(device_);
    }
  }

 private:
  static bool is_pinned(const Tensor& tensor) {
    return tensor.has_storage() && hooks.isPinnedPtr(tensor.storage().data());
  }

  void add_result(const IValue& result) {
    if (result.isTensorList()) {
      for (const IValue& item : result.toListRef()) add_result(item);
    } else if (result.isTensor() && result.toTensor().is_privateuseone()) {
      enter(result.toTensor(), true, false, began_);
    }
  }

  void enter(const Tensor& tensor, bool writes, bool partial, int64_t born_since) {
    Block* block = tensor.has_storage() && tensor.numel() ? block_of(tensor.storage()) : nullptr;
    if (!block || block->born < born_since || block->is_derived) return;
    if (tensor.is_cpu() && block->pool != kPinnedPool) return;
    int device = tensor.is_cpu() ? device_ : tensor.device().index();
    int64_t epoch = manner_.issued ? manner_.issued : now.load();
    Access access{stream_key(device, current_streams[device]), writes, partial, epoch, capture_, name_, line_};
    bool dense = tensor.is_non_overlapping_and_dense();
    int64_t item = tensor.itemsize();
    access.region.append({tensor.storage_offset() * item, dense ? tensor.numel() * item : item});
    if (!dense)
      for (auto list : {tensor.sizes(), tensor.strides()}) access.region.append(list.begin(), list.end());

    std::lock_guard lock(heap.mutex);
    auto& accesses = history_of(*block).accesses;
    if (accesses.empty() && writes && !capture_ && access.stream == stream_key(block->pool, block->home))
      meet_freed(*block, access);
    std::erase_if(accesses, [&](const Access& old) {
      if (old.capture != capture_) return old.capture && capture_;  // only one capture's are kept
      if ((writes || old.writes) && !follows(access.stream, old)) meet(old, access, false);
      bool alike = old.stream == access.stream && old.writes == writes && old.partial == partial;
      return (alike || (writes && !partial)) && old.region == access.region;  // what races with it, races with this
    });
    if (accesses.size() == History::kMostAccesses) accesses.erase(accesses.begin());
    accesses.push_back(std::move(access));
  }

  void meet_freed(const Block& block, const Access& access) {
    size_t size = (block.requested + 511) / 512;
    auto entry = freed.lower_bound({access.stream, size, 0}), end = freed.lower_bound({access.stream, size + 1, 0});
    while (entry != end) {
      auto& [freed_at, old] = entry->second;
      if (block.born >= freed_at && !follows(access.stream, old)) meet(old, access, true);
      entry = block.born >= freed_at ? freed.erase(entry) : std::next(entry);
    }
  }

  void meet(const Access& old, const Access& access, bool was_freed) {
    met_.push_back(c10::ivalue::Tuple::create(old.boxed(), access.boxed(), was_freed));
  }

  const char* name_;
  c10::DeviceIndex device_;
  c10::StreamId stream_;
  Manner manner_;
  Line line_;
  bool in_python_ = false;
  int64_t capture_ = 0;
  const int64_t began_ = now;
  std::vector<Tensor> copied_;  // the target and the source
  std::vector<IValue> met_;
};

}  // namespace foothill
