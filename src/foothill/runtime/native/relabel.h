// Running torch's CPU kernel on npu tensors: the same bytes under another label, with no copy.
#pragma once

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

Tensor make_tensor(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                   int64_t offset) {
  DispatchKeySet keys(storage.device_type() == kNpu ? DispatchKey::PrivateUse1 : DispatchKey::CPU);
  auto impl = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, dtype);
  impl->set_sizes_and_strides(sizes, strides, offset);
  return Tensor(std::move(impl));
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

// `storage` on `device`: relabelled if it is ours alone and came from that device's pool, and otherwise copied.
c10::Storage adopt(const c10::Storage& storage, Device device) {
  if (storage.device() == device) return storage;
  Block* block = block_of(storage);
  if (block && block->pool == pool_of(device) && storage.use_count() == 1) {
    storage.mutable_data_ptr().unsafe_set_device(device);
    storage.unsafeGetStorageImpl()->set_allocator(allocator_of(device));
    return storage;
  }
  c10::Storage copy = new_storage(storage.nbytes(), device);
  if (storage.nbytes()) std::memcpy(copy.mutable_data(), storage.data(), storage.nbytes());
  return copy;
}

void describe_if_new(const Tensor& tensor) {
  Block* block = block_of(tensor.storage());
  if (block && !block->item_bytes) block->describe(*tensor.unsafeGetTensorImpl());
}

// Inside it, calls go straight to kernels, and what they allocate on the CPU comes from `device`'s pool.
struct Backing {
  static constexpr auto kExcluded = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;
  c10::impl::ForceDispatchKeyGuard keys{DispatchKeySet(DispatchKey::BackendSelect), kExcluded};
  Scoped<int> pool;
  explicit Backing(Device device) : pool(serving_pool, pool_of(device)) {}
};

// One call's arguments under CPU labels.
class Relabelling {
 public:
  // `shared` keeps one CPU storage for each npu storage, which torch needs to see that a write overlaps a read.
  Relabelling(Device device, bool shared) : device_(device), shared_(shared) {}

  ~Relabelling() {
    for (const Pair& pair : pairs_) {
      if (pair.written) mark_written(pair.npu.storage());
    }
  }

  void to_host(IValue& value, bool written) {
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
        to_host(item, written);
        items.push_back(std::move(item));
      }
      value = std::move(items);
    } else if (value.isDevice() && value.toDevice().type() == kNpu) {
      value = Device(at::kCPU);
    }
  }

  // A kernel may have grown, reshaped or replaced a tensor that it wrote.
  void write_back() {
    for (Pair& pair : pairs_) {
      if (!pair.written || !pair.host_storage) continue;
      const c10::Storage& storage = pair.npu.storage();
      if (!is_alias(pair.host_storage) && pair.host_storage.data() != storage.data()) {
        c10::DataPtr& grown = pair.host_storage.mutable_data_ptr();
        c10::DataPtr lent(grown.get(), at::kCPU);
        grown.unsafe_set_device(storage.device());
        storage.set_data_ptr_noswap(std::exchange(grown, std::move(lent)));
        storage.set_nbytes(pair.host_storage.nbytes());
      }
      c10::TensorImpl *npu = pair.npu.unsafeGetTensorImpl(), *host = pair.host.unsafeGetTensorImpl();
      if (!host->storage().is_alias_of(pair.host_storage)) npu->set_storage_keep_dtype(npu_storage(host->storage()));
      if (host->sizes() != npu->sizes() || host->strides() != npu->strides() ||
          host->storage_offset() != npu->storage_offset()) {
        npu->set_sizes_and_strides(host->sizes(), host->strides(), host->storage_offset());
      }
      copy_bits(pair.host, pair.npu);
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
    Tensor npu, host;
    c10::Storage host_storage;
    bool written;
  };

  // Forward-mode autograd makes zeros that have no memory, and a kernel would answer them with more of the CPU's kind.
  Tensor zeros_for(const Tensor& npu, bool written) const {
    TORCH_CHECK(!written, "ZeroTensors are immutable. Please materialize the tensor using `.clone()`.");
    Backing backing(device_);
    at::TensorBase zeros = at::detail::empty_cpu(npu.sizes(), npu.scalar_type());
    if (zeros.nbytes()) std::memset(zeros.mutable_data_ptr(), 0, zeros.nbytes());
    return Tensor(std::move(zeros));
  }

  Tensor alias(const Tensor& npu, bool written) {
    if (npu._is_zerotensor()) return zeros_for(npu, written);
    const c10::Storage& storage = npu.storage();
    size_t needed = at::detail::computeStorageNbytes(npu.sizes(), npu.strides(), npu.itemsize(), npu.storage_offset());
    TORCH_CHECK(needed <= storage.nbytes() && (storage.data() || !needed), "a tensor of shape ", npu.sizes(), " needs ",
                needed, " bytes, but its storage has ", storage.nbytes(), ": it was freed or resized");
    Pair pair{npu, {}, {}, written};
    for (size_t index = 0; shared_ && index < pairs_.size(); ++index) {
      if (pairs_[index].npu.storage().is_alias_of(storage)) pair.host_storage = pairs_[index].host_storage;
      if (pairs_[index].npu.is_same(npu)) pair.host = pairs_[index].host;
    }
    if (!pair.host_storage) {
      pair.host_storage = alias_storage(storage, storage.data(), storage.nbytes(), at::kCPU, storage.resizable());
    }
    if (!pair.host.defined()) pair.host = with_storage(npu, pair.host_storage);
    return pairs_.emplace_back(std::move(pair)).host;
  }

  c10::Storage npu_storage(const c10::Storage& host) {
    for (size_t index = 0; host.use_count() > 1 && index < pairs_.size(); ++index) {
      if (pairs_[index].host_storage.is_alias_of(host)) return pairs_[index].npu.storage();
    }
    return adopt(host, device_);
  }

  Tensor result(Tensor host) {
    TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == at::kStrided && !host.is_quantized() && !host.is_nested(),
                                "the npu device has no sparse, quantized or nested tensors");
    if (host.use_count() > 1) {
      for (const Pair& pair : pairs_) {
        if (pair.written && pair.host.is_same(host)) return pair.npu;
      }
      c10::Storage held = host.storage();  // someone else has this tensor, so its storage must not change label
      host = with_storage(host, npu_storage(held));
    } else {
      c10::TensorImpl* impl = host.unsafeGetTensorImpl();
      impl->set_allow_tensor_metadata_change(true);
      impl->set_storage_keep_dtype(npu_storage(impl->storage()));
      impl->_change_backend_component_keys(device_);
    }
    describe_if_new(host);
    return host;
  }

  Device device_;
  bool shared_;
  c10::SmallVector<Pair, 4> pairs_;
};

}  // namespace foothill
