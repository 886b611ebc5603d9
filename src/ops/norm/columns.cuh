#pragma once

#include "gpu/async_copy.cuh"
#include "gpu/runtime.cuh"
#include "gpu/types.cuh"
#include "ops/norm/tuning.h"

namespace hotlayers::norms {

// Along x, threads and blocks share a row. Along y, they have different rows.
__device__ inline int block_thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
__device__ inline int block_threads() { return blockDim.y * blockDim.x; }

template <class Body>
__device__ void with_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

/// One thread's columns of any row. Types are chosen at run time, once for all of these columns,
/// so that one kernel serves every mixture of them.
///
/// A vector width of 1 is for rows that are not aligned. A *group* of up to a warp then has
/// neighbouring columns. It copies the aligned units of 16 bytes that cover them, and its threads
/// pick their own elements out of shared memory.
template <int kVectorWidth, int kCount>
class Columns {
  static constexpr int kVectors = kCount / kVectorWidth;
  static constexpr bool kAligned = kVectorWidth > 1;

  template <class T>
  using Vector = gpu::Vector<T, kVectorWidth>;

 public:
  using Values = gpu::Vector<float, kCount>;
  /// Loads that may still be in flight, with room for any type.
  using Pending = gpu::Vector<gpu::Fetched<Vector<float>>, kVectors>;

  __device__ explicit Columns(const Task& task)
      : rows_(task.rows),
        width_(static_cast<int>(task.width)),
        stride_(kAligned ? blockDim.x * kVectorWidth : min(blockDim.x, gpu::kWarpSize)),
        first_((blockIdx.x * blockDim.x + threadIdx.x - lane()) * kCount + lane() * kVectorWidth),
        owned_(kAligned ? 0 : in_groups(width_ - first_ + stride_ - 1)) {}

  __device__ bool has(int i) const {
    return kAligned ? at(i / kVectorWidth * kVectorWidth) < width_ : i < owned_;
  }
  __device__ bool has_first_column() const { return first_ == 0; }

  /// Starts copying a row into the thread's own part of a stage, and moves `stage` past it. What
  /// does not exist reads as zeros.
  __device__ void request(const Rows& rows, int64_t row, bool exists, std::byte*& stage) const {
    if constexpr (kAligned) {
      const auto copy = [&]<class T>(T) {
        const T* from = start<T>(rows, row);
#pragma unroll
        for (int vector = 0; vector < kVectors;
             ++vector, stage += block_threads() * sizeof(Vector<T>)) {
          gpu::copy_or_zero_async<sizeof(Vector<T>)>(
              gpu::shared_address(stage + block_thread() * sizeof(Vector<T>)),
              from + vector * stride_, !exists || !has(vector * kVectorWidth));
        }
      };
      if constexpr (kVectorWidth == 4) {
        if (rows.dtype == DType::kFloat32) return copy(float{});
      }
      copy(uint16_t{});
    } else if (rows.column_stride == 1) {
      with_size(rows.dtype, [&]<class T>(T) {
        request_units(start<T>(rows, row), exists && !ends_matrix(rows, row), stage);
      });
    }
  }

  /// Reads what `request` has copied, given the same arguments.
  __device__ Values read(const Rows& rows, int64_t row, bool exists, std::byte*& stage) const {
    if (column_stride(rows) != 1 || (!kAligned && ends_matrix(rows, row))) {
      if (column_stride(rows) == 1)
        with_size(rows.dtype, [&]<class T>(T) { take_units<T>(stage); });
      return load(rows, row, exists);
    }
    Values values;
    with_row_type(rows.dtype, [&]<class T>(T) {
      if constexpr (kAligned) {
#pragma unroll
        for (int vector = 0; vector < kVectors;
             ++vector, stage += block_threads() * sizeof(Vector<T>)) {
          widen(reinterpret_cast<const Vector<T>*>(stage)[block_thread()], values, vector);
        }
      } else {
        const int skipped = misalignment(start<T>(rows, row) - lane());
        const T* from = reinterpret_cast<const T*>(take_units<T>(stage) + skipped) + lane();
        with_step(rows, [&](auto step) {
#pragma unroll
          for (int i = 0; i < kCount; ++i) values[i] = static_cast<float>(from[i * step]);
        });
      }
    });
    return values;
  }

  /// Starts loading a row straight into registers. What does not exist reads as zeros.
  __device__ Pending fetch(const Rows& rows, int64_t row, bool exists) const {
    Pending pending;
    with_size(rows.dtype, [&]<class T>(T) {
      const T* from = start<T>(rows, row);
      with_step(rows, [&](auto step) {
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          if (!exists || !has(vector * kVectorWidth)) continue;
          pending[vector].template load<Vector<T>>(from + vector * step);
        }
      });
    });
    return pending;
  }

  __device__ Values unpack(const Rows& rows, const Pending& pending) const {
    Values values;
    with_type(rows.dtype, [&]<class T>(T) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector)
        widen(pending[vector].template get<Vector<T>>(), values, vector);
    });
    return values;
  }

  __device__ Values load(const Rows& rows, int64_t row, bool exists) const {
    return unpack(rows, fetch(rows, row, exists));
  }

  /// As `load`, for a matrix that would push the parameters out of L1.
  __device__ Values stream(const Rows& rows, int64_t row, bool exists) const {
    Values values;
    with_row_type(rows.dtype, [&]<class T>(T) {
      using Words = gpu::Vector<uint32_t, sizeof(Vector<T>) / 4>;
      const T* from = start<T>(rows, row);
      Words vectors[kVectors] = {};
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        if (exists && has(vector * kVectorWidth))
          vectors[vector] = gpu::load_once<Words>(from + vector * stride_);
      }
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        widen(cuda::std::bit_cast<Vector<T>>(vectors[vector]), values, vector);
      }
    });
    return values;
  }

  __device__ void prefetch(const Rows& rows, int64_t row) const {
    with_size(rows.dtype, [&]<class T>(T) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        if (has(vector * kVectorWidth)) gpu::prefetch_l2(start<T>(rows, row) + vector * stride_);
      }
    });
  }

  __device__ Values parameter(const Rows& rows, float absent) const {
    if (rows) return load(rows, 0, true);
    Values values;
#pragma unroll
    for (float& value : values.values) value = absent;
    return values;
  }

  __device__ void store(const Rows& rows, int64_t row, const Values& values) const {
    if (!rows) return;
    with_row_type(rows.dtype, [&]<class T>(T) {
      T* to = start<T>(rows, row);
      with_step(rows, [&](auto step) {
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          if (has(vector * kVectorWidth)) narrow<T>(values, vector).store(to + vector * step);
        }
      });
    });
  }

  /// Stores into a row of the workspace, which is aligned.
  __device__ void store_floats(float* row, const Values& values) const {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      if (has(vector * kVectorWidth))
        narrow<float>(values, vector).store(row + at(vector * kVectorWidth));
    }
  }

  /// Rounds the values to that type.
  __device__ static void round(DType dtype, Values& values) {
    with_type(dtype, [&]<class T>(T) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector)
        widen(narrow<T>(values, vector), values, vector);
    });
  }

 private:
  template <class Body>
  __device__ static void with_size(DType dtype, const Body& body) {
    dtype == DType::kFloat32 ? body(float{}) : body(uint16_t{});
  }

  /// Vectors of 8 are for 16-bit rows alone.
  template <class Body>
  __device__ static void with_row_type(DType dtype, const Body& body) {
    if constexpr (kVectorWidth < 8) return with_type(dtype, body);
    dtype == DType::kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
  }

  /// The thread's place in its group. In aligned rows, that is all threads of the block's row.
  __device__ static int lane() { return kAligned ? threadIdx.x : threadIdx.x % gpu::kWarpSize; }

  /// Divides by a group's threads, which are a power of two.
  __device__ int in_groups(int count) const { return count >> (__ffs(stride_) - 1); }

  __device__ static int misalignment(const void* address) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(address) % 16);
  }

  /// The card reads a unit whole, even to keep a part of it. So a row whose last unit may pass the
  /// matrix's end is loaded an element at a time.
  __device__ bool ends_matrix(const Rows& rows, int64_t row) const {
    return (rows_ - 1 - row) * rows.row_stride < 8;
  }

  /// A group has room in a stage for one unit more than its columns fill.
  template <class T>
  __device__ int group_bytes() const {
    return stride_ * kCount * sizeof(T) + 16;
  }

  template <class T>
  __device__ std::byte* take_units(std::byte*& stage) const {
    const int bytes = group_bytes<T>();
    std::byte* own = stage + in_groups(block_thread()) * bytes;
    stage += in_groups(block_threads()) * bytes;
    return own;
  }

  /// The first unit may begin before the row, but the last one is cut where the row ends.
  template <class T>
  __device__ void request_units(const T* own, bool exists, std::byte*& stage) const {
    constexpr int kWholeUnits = kCount * sizeof(T) / 16;
    const int skipped = misalignment(own - lane());
    const auto* from = reinterpret_cast<const std::byte*>(own - lane()) - skipped;
    const int columns = exists ? width_ - (first_ - lane()) : 0;
    const int bytes = columns > 0 ? skipped + columns * static_cast<int>(sizeof(T)) : 0;
    const uint32_t to = gpu::shared_address(take_units<T>(stage));
#pragma unroll
    for (int i = 0; i <= kWholeUnits; ++i) {
      const int at = (i * stride_ + lane()) * 16;
      if (i < kWholeUnits || at < group_bytes<T>())
        gpu::copy_part_async(to + at, from + at, bytes - at);
    }
  }

  /// Calls `body` with the elements from one of the thread's vectors to its next. Single columns
  /// would spend most of their time on addresses, so their usual step is a constant.
  template <class Body>
  __device__ void with_step(const Rows& rows, const Body& body) const {
    const auto step = stride_ * column_stride(rows);
    if (!kAligned && step == gpu::kWarpSize)
      return body(std::integral_constant<int, gpu::kWarpSize>{});
    body(step);
  }

  __device__ int at(int i) const { return first_ + i / kVectorWidth * stride_ + i % kVectorWidth; }

  __device__ static auto column_stride(const Rows& rows) {
    if constexpr (kAligned) {
      return 1;
    } else {
      return rows.column_stride;
    }
  }

  template <class T>
  __device__ T* start(const Rows& rows, int64_t row) const {
    return static_cast<T*>(rows.data) + (row * rows.row_stride + first_ * column_stride(rows));
  }

  template <class T>
  __device__ static Vector<T> narrow(const Values& values, int vector) {
    Vector<T> result;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i)
      result[i] = static_cast<T>(values[vector * kVectorWidth + i]);
    return result;
  }

  template <class T>
  __device__ static void widen(const Vector<T> from, Values& values, int vector) {
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      if constexpr (std::is_same_v<T, __nv_bfloat16> && kVectorWidth > 1) {
        // One instruction for either half of a word, where a cast takes two for the upper one.
        const uint32_t word =
            cuda::std::bit_cast<gpu::Vector<uint32_t, kVectorWidth / 2>>(from)[i / 2];
        values[vector * kVectorWidth + i] =
            __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xFFFF0000);
      } else {
        values[vector * kVectorWidth + i] = static_cast<float>(from[i]);
      }
    }
  }

  int64_t rows_;
  int width_, stride_, first_;
  /// In unaligned rows, the thread's columns from this one on lie past the end.
  int owned_;
};

}  // namespace hotlayers::norms
