// The caching allocator, and the record that it keeps of each block.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <bit>
#include <map>

#include "backing.h"

namespace foothill {

constexpr int kNoStream = -1;
constexpr size_t kHeaderBytes = 256;

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};
c10::DeviceIndex device_count = 0;
std::atomic<int64_t> now = 1;  // the epoch of device/streams.py, which each allocation, event and wait advances

c10::DeviceIndex resolve_index(c10::DeviceIndex index) {
  TORCH_CHECK(index < device_count, "invalid device ordinal: npu:", int(index), " does not exist, as there are ",
              int(device_count), " npu devices (set FOOTHILL_DEVICES for more)");
  return index < 0 ? current_device : index;
}

struct Block {
  int pool;
  size_t size, requested = 0;
  uint64_t freed_at = 0;
  int format = -1;     // -1 is the default for the rank
  bool tiled = false;  // whether the bytes are not where sizes and strides say
  int16_t home = 0;    // the stream that gets it back when it is freed
  int item_bytes = 0;  // of the first tensor, which the next two also describe; 0 for a bare storage
  c10::DimVector base_sizes, base_strides;
  int64_t born = 0;                         // an epoch
  std::shared_ptr<struct History> history;  // ordering.h keeps it
  std::atomic<int64_t> writes = 0;
  std::atomic<bool> has_derived = false;
  bool is_derived = false;  // the card has no such memory, so nothing can race on it
  std::map<std::pair<int64_t, int64_t>, c10::Storage> derived;  // by key and byte offset

  char* data() { return reinterpret_cast<char*>(this) + kHeaderBytes; }
  static Block* at(void* data) { return reinterpret_cast<Block*>(static_cast<char*>(data) - kHeaderBytes); }
  // What the card's allocator counts for a request.
  static size_t counted(size_t bytes) { return (bytes + 32 + 511) / 512 * 512; }

  void describe(const c10::TensorImpl& tensor) {
    item_bytes = tensor.itemsize();
    base_sizes = tensor.sizes();
    base_strides = tensor.strides();
  }
  void mark_written();
};
static_assert(sizeof(Block) <= kHeaderBytes);  // it lies in front of the host's memory

// A GPU's memory comes from torch's allocator, which does the caching.
struct GpuBlock : Block {
  c10::DataPtr memory;
};

void retire_history(Block& block);
void wait_for_devices();

struct Pool {
  std::map<size_t, std::vector<Block*>> idle;  // by size, oldest first
  size_t idle_bytes = 0, total = SIZE_MAX, limit = SIZE_MAX;
  c10::CachingDeviceAllocator::DeviceStats stats;
};

// Never destroyed, since tensors outlive static objects.
struct Heap {
  std::mutex mutex;
  std::array<Pool, kPinnedPool + 1> pools;
  std::map<const void*, Block*> blocks;  // by data pointer, whether in use or idle
  uint64_t clock = 0;
}& heap = *new Heap;

void Block::mark_written() {
  ++writes;
  if (!has_derived) return;
  decltype(derived) stale;  // freed after the lock is released
  std::lock_guard lock(heap.mutex);
  has_derived = false;
  stale.swap(derived);
}

void count(c10::CachingAllocator::StatArray& stats, const Block& block, int64_t change) {
  for (auto* stat : {&stats[0], &stats[block.size <= (1 << 20) ? 1 : 2]}) {
    change > 0 ? stat->increase(change) : stat->decrease(-change);
  }
}

void count_segment(Block& block, int64_t sign) {
  auto& stats = heap.pools[block.pool].stats;
  count(stats.segment, block, sign);
  count(stats.reserved_bytes, block, sign * block.size);
  ++(sign > 0 ? stats.num_device_alloc : stats.num_device_free);
}

void count_use(Block& block, void* data, int64_t sign) {
  auto& stats = heap.pools[block.pool].stats;
  int64_t bytes = sign * Block::counted(block.requested);
  count(stats.allocation, block, sign);
  count(stats.active, block, sign);
  count(stats.allocated_bytes, block, bytes);
  count(stats.active_bytes, block, bytes);
  count(stats.requested_bytes, block, sign * block.requested);
  Device device = block.pool < kMaxDevices ? Device(kNpu, block.pool) : Device(at::kCPU);
  c10::reportMemoryUsageToProfiler(data, bytes, stats.allocated_bytes[0].current, stats.reserved_bytes[0].current,
                                   device);
}

// Hands the longest-idle blocks back to the system. The caller holds the lock.
void trim(Pool& pool, size_t bytes_to_keep) {
  while (pool.idle_bytes > bytes_to_keep) {
    std::vector<Block*>* oldest = nullptr;
    for (auto& [size, blocks] : pool.idle) {
      if (!blocks.empty() && (!oldest || blocks[0]->freed_at < oldest->front()->freed_at)) oldest = &blocks;
    }
    auto first = bytes_to_keep ? oldest->begin() + 1 : oldest->end();
    for (auto entry = oldest->begin(); entry != first; ++entry) {
      Block* block = *entry;
      pool.idle_bytes -= block->size;
      count_segment(*block, -1);
      heap.blocks.erase(block->data());
      block->~Block();
      std::free(block);
    }
    oldest->erase(oldest->begin(), first);
  }
}

Block* new_block(int pool_index, size_t size) {
  Pool& pool = heap.pools[pool_index];
  // Blocks are never split, so sizes that keep changing would otherwise pile up.
  trim(pool, (size_t(512) << 20) + pool.stats.allocated_bytes[0].peak / 2);
  void* memory = std::aligned_alloc(kHeaderBytes, kHeaderBytes + size);
  if (!memory) {
    trim(pool, 0);
    ++pool.stats.num_alloc_retries;
    if (!(memory = std::aligned_alloc(kHeaderBytes, kHeaderBytes + size))) return nullptr;
  }
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t huge = 2 << 20;
  uintptr_t start = reinterpret_cast<uintptr_t>(memory), aligned = (start + huge - 1) / huge * huge;
  if (size >= 2 * huge)
    madvise(reinterpret_cast<void*>(aligned), (start + size - aligned) / huge * huge, MADV_HUGEPAGE);
#endif
  auto* block = new (memory) Block{pool_index, size};
  heap.blocks[block->data()] = block;
  count_segment(*block, 1);
  return block;
}

void free_block(void* data) {
  if (!data) return;
  Block* block = Block::at(data);
  block->mark_written();
  std::lock_guard lock(heap.mutex);
  Pool& pool = heap.pools[block->pool];
  count_use(*block, data, -1);
  if (block->history) retire_history(*block);
  block->requested = 0;
  block->freed_at = ++heap.clock;
  pool.idle[block->size].push_back(block);
  pool.idle_bytes += block->size;
}

[[noreturn]] void out_of_memory(int pool_index, size_t counted) {
  using c10::CachingAllocator::format_size;
  Pool& pool = heap.pools[pool_index];
  size_t in_use = pool.stats.allocated_bytes[0].current;
  ++pool.stats.num_ooms;
  bool device = pool_index < kMaxDevices;
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str(device ? "NPU" : "Host", " out of memory. Tried to allocate ", format_size(counted), " (",
               device ? c10::str("NPU ", pool_index, "; ") : "", format_size(in_use), " already allocated; ",
               in_use + counted > pool.limit ? format_size(pool.limit) + " allowed" : "the system has no more", ")."));
}

// The caller holds the lock.
void begin_use(Block* block, void* data, size_t bytes) {
  block->requested = bytes;
  block->format = -1;
  block->tiled = block->is_derived = false;
  block->item_bytes = 0;
  block->home = block->pool < kMaxDevices ? current_streams[block->pool] : 0;
  block->born = now++;
  count_use(*block, data, 1);
}

void free_gpu_block(void* context) {
  std::unique_ptr<GpuBlock> block(static_cast<GpuBlock*>(context));  // freed after the lock is released
  std::lock_guard lock(heap.mutex);
  count_use(*block, block->memory.get(), -1), count_segment(*block, -1);
  if (block->history) retire_history(*block);
  heap.blocks.erase(block->memory.get());
}

// Takes `memory`, which a kernel allocated inside a `Backing`, as the memory of the npu `device`.
c10::DataPtr take_memory(c10::DataPtr& memory, size_t bytes, Device device) {
  if (!on_gpu(device)) return memory.unsafe_set_device(device), std::move(memory);
  if (!bytes) return {nullptr, nullptr, free_block, device};
  std::lock_guard lock(heap.mutex);
  Pool& pool = heap.pools[device.index()];
  size_t counted = Block::counted(bytes);
  if (pool.stats.allocated_bytes[0].current + counted > pool.limit) out_of_memory(device.index(), counted);
  void* data = memory.get();
  auto* block = new GpuBlock{{device.index(), counted}, std::move(memory)};
  heap.blocks[data] = block;
  count_segment(*block, 1), begin_use(block, data, bytes);
  return {data, block, free_gpu_block, device};
}

c10::DataPtr allocate_block(int pool_index, size_t bytes, Device label) {
  if (!bytes) return {nullptr, nullptr, free_block, label};
  if (on_gpu(label)) {
    Backing backing(label);
    c10::DataPtr memory = c10::GetAllocator(backing_type)->allocate(bytes);
    return take_memory(memory, bytes, label);
  }
  size_t counted = Block::counted(std::min(bytes, SIZE_MAX / 4));
  size_t step = std::max<size_t>(512, std::bit_floor(counted) / 8), size = (counted + step - 1) / step * step;
  std::lock_guard lock(heap.mutex);
  Pool& pool = heap.pools[pool_index];
  Block* block = nullptr;
  if (pool.stats.allocated_bytes[0].current + counted <= pool.limit) {
    for (auto fit = pool.idle.lower_bound(size); !block && fit != pool.idle.end() && fit->first <= size * 3 / 2;
         ++fit) {
      if (fit->second.empty()) continue;
      block = fit->second.back();
      fit->second.pop_back();
      pool.idle_bytes -= block->size;
    }
    if (!block) block = new_block(pool_index, size);
  }
  if (!block) out_of_memory(pool_index, counted);
  begin_use(block, block->data(), bytes);
  return {block->data(), block->data(), free_block, label};
}

// The block of `data`, which may point anywhere, or null.
Block* find_block(const void* data) {
  std::lock_guard lock(heap.mutex);
  auto after = heap.blocks.upper_bound(data);
  if (after == heap.blocks.begin()) return nullptr;
  auto [start, block] = *std::prev(after);
  return data < static_cast<const char*>(start) + block->size ? block : nullptr;
}

Block* block_of(const c10::Storage& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  if (pointer.get_deleter() == free_block) return pointer.get() ? Block::at(pointer.get()) : nullptr;
  if (pointer.get_deleter() == free_gpu_block) return static_cast<GpuBlock*>(pointer.get_context());
  // pickle reads a storage through another that borrows its memory, and must not take tiles for plain bytes.
  Block* lender = pointer.device().type() == kNpu ? find_block(pointer.get()) : nullptr;
  return lender && lender->tiled ? lender : nullptr;
}

// An npu storage that borrows its memory, as one from DLPack does, counts the write on the block that lent it.
void mark_written(const c10::Storage& storage) {
  Block* block = block_of(storage);
  if (!block && storage.device_type() == kNpu) block = find_block(storage.data());
  if (block) block->mark_written();
}

bool is_tiled(const c10::Storage& storage) {
  Block* block = block_of(storage);
  return block && block->tiled;
}

template <class Base>
struct HostBytes : Base {
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

template <class Visit>
void visit_stats(int pool, Visit visit) {
  std::lock_guard lock(heap.mutex);
  auto& all = heap.pools[pool].stats;
  for (auto* stats : {&all.allocation, &all.segment, &all.active, &all.allocated_bytes, &all.reserved_bytes,
                      &all.active_bytes, &all.requested_bytes}) {
    for (auto& stat : *stats) visit(all, stat);
  }
}

struct NpuAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_block(current_device, bytes, {kNpu, current_device}); }
  c10::DeleterFnPtr raw_deleter() const override { return backing_type == at::kCPU ? free_block : nullptr; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    copy_bytes(to, {kNpu, current_device}, from, {kNpu, current_device}, bytes);
  }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}  // streams run in order
  void emptyCache(c10::MempoolId_t) override {
    wait_for_devices();  // as the card's allocator does
    if (backing_type != at::kCPU) c10::getDeviceAllocator(backing_type)->emptyCache();
    std::lock_guard lock(heap.mutex);
    for (Pool& pool : heap.pools) trim(pool, 0);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(heap.mutex);
    return heap.pools[resolve_index(device)].stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    visit_stats(resolve_index(device), [](auto& all, auto& stat) {
      stat.reset_accumulated();
      all.num_ooms = all.num_alloc_retries = all.num_device_alloc = all.num_device_free = 0;
    });
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    visit_stats(resolve_index(device), [](auto&, auto& stat) { stat.reset_peak(); });
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    size_t total = heap.pools[resolve_index(device)].total;
    return {total - std::min<size_t>(total, getDeviceStats(device).reserved_bytes[0].current), total};
  }
};
auto& npu_allocator = *new NpuAllocator;

struct PinnedAllocator : HostBytes<at::HostAllocator> {
  c10::DataPtr allocate(size_t bytes) override { return allocate_block(kPinnedPool, bytes, at::kCPU); }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {
    std::lock_guard lock(heap.mutex);
    trim(heap.pools[kPinnedPool], 0);
  }
  at::HostStats get_stats() override { TORCH_CHECK_NOT_IMPLEMENTED(false, "npu keeps no statistics of pinned memory"); }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
auto& pinned_allocator = *new PinnedAllocator;

// Takes the place of torch's CPU allocator. It passes everything on, except inside the calls that foothill makes.
struct CpuAllocator : HostBytes<c10::Allocator> {
  static inline c10::Allocator* const stock = c10::GetCPUAllocator();

  c10::DataPtr allocate(size_t bytes) override {
    return serving_pool == kNoPool ? stock->allocate(bytes) : allocate_block(serving_pool, bytes, at::kCPU);
  }
  c10::DeleterFnPtr raw_deleter() const override {  // oneDNN's buffers
    return [](void* data) { find_block(data) ? free_block(data) : stock->raw_deallocate(data); };
  }
}& cpu_allocator = *new CpuAllocator;

c10::Allocator* allocator_of(Device device) {
  if (device.is_cpu()) return &cpu_allocator;
  return device.type() == kNpu ? &npu_allocator : c10::GetAllocator(device.type());
}

c10::Storage new_storage(size_t bytes, Device device) {
  return {c10::Storage::use_byte_size_t(), bytes, allocate_block(pool_of(device), bytes, device), allocator_of(device),
          /*resizable=*/true};
}

}  // namespace foothill
