#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

namespace tenure::support {

/// Small blocks of heap memory. Each thread caches the blocks that it frees, by size, for its next
/// allocations. A block may be freed on another thread than the one that allocated it.
class ThreadBlocks {
 public:
  [[nodiscard]] static void* allocate(std::size_t bytes) {
    const std::size_t size = size_of(bytes);
    Cache& mine = cache();
    if (size >= sizes || mine.first[size] == nullptr) return take_from_heap(size);
    ++mine.room[size];
    return std::exchange(mine.first[size], mine.first[size]->next);
  }

  static void deallocate(void* block, std::size_t bytes) noexcept {
    const std::size_t size = size_of(bytes);
    Cache& mine = cache();
    if (size >= sizes || mine.room[size] == 0) return ::operator delete(block);
    --mine.room[size];
    mine.first[size] = new (block) Block{mine.first[size]};
  }

 private:
  static constexpr std::size_t step = 16;
  static constexpr std::size_t sizes = 41;  // Up to 640 bytes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  static constexpr std::uint8_t most_of_a_size = 0;  // A cached block would hide a use after free.
#else
  static constexpr std::uint8_t most_of_a_size = 255;
#endif

  struct Block {
    Block* next;
  };

  /// Has no destructor, because other thread-local destructors may still free blocks, in any order.
  struct Cache {
    std::array<Block*, sizes> first{};
    /// How many more blocks of each size may be cached. All zero unless the thread has a `Closer`
    /// to free them.
    std::array<std::uint8_t, sizes> room{};
    bool opened = false;
  };

  struct Closer {
    ~Closer() {
      cache().room = {};
      for (Block*& first : cache().first) {
        while (first != nullptr) ::operator delete(std::exchange(first, first->next));
      }
    }
  };

  static Cache& cache() noexcept {
    constinit static thread_local Cache mine;
    return mine;
  }

  /// A thread begins to cache blocks here, so a thread that only frees blocks caches none.
  static void* take_from_heap(std::size_t size) {
    if (size < sizes && !std::exchange(cache().opened, true)) {
      static thread_local const Closer closer;
      cache().room.fill(most_of_a_size);
    }
    return ::operator new(size * step);
  }

  static constexpr std::size_t size_of(std::size_t bytes) noexcept {
    return (bytes + step - 1) / step;
  }
};

}  // namespace tenure::support
