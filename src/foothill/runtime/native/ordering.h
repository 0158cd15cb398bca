// Notes when the default stream last used each block, so that a program with one stream runs no Python for the race
// rules. Any other use goes to device/races.py, which decides what is a race.
#pragma once

#include "program.h"

namespace foothill {

// The tensors of one call that does work on the device.
class Use {
 public:
  struct Manner {
    bool waits = false;    // the host waits for the stream
    bool partial = false;  // it may touch only some elements of its arguments
    bool copies = false, non_blocking = false;
  };

  // `name` must outlive the blocks.
  template <class IsWritten>
  Use(const char* name, Device device, Manner manner, const Tensors& tensors, IsWritten is_written)
      : name_(name), device_(device.index()), manner_(manner) {
    bool starts_copy = false;
    for (const Tensor* tensor : tensors) {
      if (manner.copies && tensor->is_cpu())
        (manner.non_blocking && is_pinned(*tensor) ? starts_copy : manner_.waits) = true;
    }
    in_python_ = starts_copy || current_streams[device_] || tracking >= (manner_.waits ? kTrackWaits : kTrackAll);
    for (size_t index : c10::irange(tensors.size())) {
      const Tensor& tensor = *tensors[index];
      if (in_python_ && (block_on_device(tensor) || (manner.copies && is_pinned(tensor)))) {
        (is_written(index) ? written_ : read_).push_back(tensor);
      } else if (!in_python_ && !manner.partial) {
        stamp(tensor, is_written(index));
      }
    }
  }

  void finish(c10::ArrayRef<IValue> results) {
    for (const IValue& result : results) add_result(result);
    if (in_python_) {
      Scoped hide(hidden, int(kFromAll));
      call_hook("used", {name_, int64_t(device_), manner_.waits, manner_.partial, read_, written_, made_});
    } else if (manner_.waits) {
      settled[device_] = now++;
    }
  }

 private:
  static bool is_pinned(const Tensor& tensor) {
    return tensor.is_cpu() && tensor.has_storage() && hooks.isPinnedPtr(tensor.storage().data());
  }
  static Block* block_on_device(const Tensor& tensor) {
    return tensor.is_privateuseone() && tensor.has_storage() ? block_of(tensor.storage()) : nullptr;
  }

  void add_result(const IValue& result) {
    if (result.isTensorList()) {
      for (const IValue& item : result.toListRef()) add_result(item);
    } else if (Block* block = result.isTensor() ? block_on_device(result.toTensor()) : nullptr;
               block && block->born >= began_) {
      in_python_ ? made_.push_back(result.toTensor()) : stamp(result.toTensor(), true);
    }
  }

  // A stamp has no range, so a use of part of a block leaves none.
  void stamp(const Tensor& tensor, bool written) const {
    Block* block = block_on_device(tensor);
    if (!block || tensor.nbytes() != block->requested || !tensor.is_non_overlapping_and_dense()) return;
    (written ? block->written_at : block->read_at) = now;
    if (written) block->writer = name_;
  }

  const char* name_;
  c10::DeviceIndex device_;
  Manner manner_;
  bool in_python_;
  const int64_t began_ = now;
  std::vector<Tensor> read_, written_, made_;
};

}  // namespace foothill
