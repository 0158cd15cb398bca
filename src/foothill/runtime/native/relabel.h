// Running the backing's kernel on npu tensors: the same bytes under another label, with no copy.
#pragma once

#include <ATen/ops/zeros.h>

#include "device.h"

namespace foothill {

void release_owner(void* owner) { c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(owner)); }

bool is_alias(const c10::Storage& storage) { return storage.data_ptr().get_deleter() == release_owner; }

// A storage for `bytes` bytes of `owner` at `data`, which keeps `owner` alive.
c10::Storage alias_storage(const c10::Storage& owner, const void* data, size_t bytes, Device label, bool resizable) {
  c10::StorageImpl* impl = owner.unsafeGetStorageImpl();
  c10::raw::intrusive_ptr::incref(impl);
  c10::DataPtr pointer(const_cast<void*>(data), impl, release_owner, label);
  return {c10::Storage::use_byte_size_t(), bytes, std::move(pointer), allocator_of(label), resizable};
}

void copy_bits(const Tensor& from, const Tensor& to) {
  if (from.is_conj() != to.is_conj()) to._set_conj(from.is_conj());
  if (from.is_neg() != to.is_neg()) to._set_neg(from.is_neg());
}

Tensor with_storage(const Tensor& like, c10::Storage storage) {
  Tensor tensor = make_tensor(std::move(storage), like.dtype(), like.sizes(), like.strides(), like.storage_offset());
  copy_bits(like, tensor);
  return tensor;
}

// `storage` on `device`: relabelled if it is ours alone and was allocated for that device, and otherwise copied.
c10::Storage adopt(const c10::Storage& storage, Device device) {
  if (storage.device() == device) return storage;
  Block* block = block_of(storage);
  bool fits = on_gpu(device) ? storage.device() == backing_of(device) && storage.resizable() && !is_alias(storage)
                             : block && block->pool == pool_of(device);
  if (fits && storage.use_count() == 1) {
    storage.set_data_ptr_noswap(take_memory(storage.mutable_data_ptr(), storage.nbytes(), device));
    storage.unsafeGetStorageImpl()->set_allocator(allocator_of(device));
    return storage;
  }
  c10::Storage copy = new_storage(storage.nbytes(), device);
  copy_bytes(copy.mutable_data(), device, storage.data(), storage.device(), storage.nbytes());
  return copy;
}

void describe_if_new(const Tensor& tensor) {
  Block* block = block_of(tensor.storage());
  if (block && !block->item_bytes) block->describe(*tensor.unsafeGetTensorImpl());
}

// One call's arguments under the backing's labels.
class Relabelling {
 public:
  // `shared` keeps one alias for each npu storage, which torch needs to see that a write overlaps a read.
  Relabelling(Device device, bool shared) : device_(device), shared_(shared) {}

  ~Relabelling() {
    for (const Pair& pair : pairs_) {
      if (pair.written) mark_written(pair.npu.storage());
    }
  }

  void to_backing(IValue& value, bool written) {
    if (value.isTensor()) {
      const Tensor& tensor = value.toTensor();
      if (tensor.defined() && tensor.is_privateuseone()) {
        value = alias(tensor, written);
      } else if (written && tensor.defined()) {
        pairs_.push_back({tensor, tensor, {}, true});  // the target of a copy to the host
      }
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList items(value.toList().elementType());
      for (IValue item : value.toListRef()) {
        to_backing(item, written);
        items.push_back(std::move(item));
      }
      value = std::move(items);
    } else if (value.isDevice() && value.toDevice().type() == kNpu) {
      value = backing_of({kNpu, resolve_index(value.toDevice().index())});
    }
  }

  // A kernel may have grown, reshaped or replaced a tensor that it wrote.
  void write_back() {
    for (Pair& pair : pairs_) {
      if (!pair.written || !pair.alias_bytes) continue;
      const c10::Storage& storage = pair.npu.storage();
      if (!is_alias(pair.alias_bytes) && pair.alias_bytes.data() != storage.data()) {
        c10::DataPtr& grown = pair.alias_bytes.mutable_data_ptr();
        storage.set_data_ptr_noswap(take_memory(grown, pair.alias_bytes.nbytes(), storage.device()));
        grown = {storage.mutable_data(), backing_of(storage.device())};
        storage.set_nbytes(pair.alias_bytes.nbytes());
      }
      c10::TensorImpl *npu = pair.npu.unsafeGetTensorImpl(), *made = pair.alias.unsafeGetTensorImpl();
      if (!made->storage().is_alias_of(pair.alias_bytes)) npu->set_storage_keep_dtype(npu_storage(made->storage()));
      if (made->sizes() != npu->sizes() || made->strides() != npu->strides() ||
          made->storage_offset() != npu->storage_offset()) {
        npu->set_sizes_and_strides(made->sizes(), made->strides(), made->storage_offset());
      }
      copy_bits(pair.alias, pair.npu);
      describe_if_new(pair.npu);
    }
  }

  void to_npu(IValue& value) {
    if (value.isTensorList()) {
      c10::impl::GenericList items = value.toList();
      for (size_t index : c10::irange(items.size())) {
        IValue item = items.extract(index);
        to_npu(item);
        items.set(index, std::move(item));
      }
    } else if (value.isTensor() && value.toTensor().defined()) {
      value = result(std::move(value).toTensor());
    }
  }

 private:
  struct Pair {
    Tensor npu, alias;
    c10::Storage alias_bytes;
    bool written;
  };

  // Forward-mode autograd makes zeros that have no memory, and a kernel would answer them with more of the CPU's kind.
  Tensor zeros_for(const Tensor& npu, bool written) const {
    TORCH_CHECK(!written, "ZeroTensors are immutable. Please materialize the tensor using `.clone()`.");
    Backing backing(device_);
    return at::zeros(npu.sizes(), at::TensorOptions(npu.dtype()).device(backing_of(device_)));
  }

  Tensor alias(const Tensor& npu, bool written) {
    if (npu._is_zerotensor()) return zeros_for(npu, written);
    const c10::Storage& storage = npu.storage();
    size_t needed = at::detail::computeStorageNbytes(npu.sizes(), npu.strides(), npu.itemsize(), npu.storage_offset());
    TORCH_CHECK(needed <= storage.nbytes() && (storage.data() || !needed), "a tensor of shape ", npu.sizes(), " needs ",
                needed, " bytes, but its storage has ", storage.nbytes(), ": it was freed or resized");
    Pair pair{npu, {}, {}, written};
    for (size_t index = 0; shared_ && index < pairs_.size(); ++index) {
      if (pairs_[index].npu.storage().is_alias_of(storage)) pair.alias_bytes = pairs_[index].alias_bytes;
      if (pairs_[index].npu.is_same(npu)) pair.alias = pairs_[index].alias;
    }
    if (!pair.alias_bytes) {
      Device label = backing_of(storage.device());
      pair.alias_bytes = alias_storage(storage, storage.data(), storage.nbytes(), label, storage.resizable());
    }
    if (!pair.alias.defined()) pair.alias = with_storage(npu, pair.alias_bytes);
    return pairs_.emplace_back(std::move(pair)).alias;
  }

  c10::Storage npu_storage(const c10::Storage& made) {
    for (size_t index = 0; made.use_count() > 1 && index < pairs_.size(); ++index) {
      if (pairs_[index].alias_bytes.is_alias_of(made)) return pairs_[index].npu.storage();
    }
    return adopt(made, device_);
  }

  Tensor result(Tensor made) {
    TORCH_CHECK_NOT_IMPLEMENTED(made.layout() == at::kStrided && !made.is_quantized() && !made.is_nested(),
                                "the npu device has no sparse, quantized or nested tensors");
    if (made.use_count() > 1) {
      for (const Pair& pair : pairs_) {
        if (pair.written && pair.alias.is_same(made)) return pair.npu;
      }
      c10::Storage held = made.storage();  // someone else has this tensor, so its storage must not change label
      made = with_storage(made, npu_storage(held));
    } else {
      c10::TensorImpl* impl = made.unsafeGetTensorImpl();
      impl->set_allow_tensor_metadata_change(true);
      impl->set_storage_keep_dtype(npu_storage(impl->storage()));
      impl->_change_backend_component_keys(device_);
    }
    describe_if_new(made);
    return made;
  }

  Device device_;
  bool shared_;
  c10::SmallVector<Pair, 4> pairs_;
};

}  // namespace foothill
